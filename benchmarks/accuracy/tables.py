"""Lays out a report's records as tables: one row per record, then the paper's layouts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hfi.benchmarks.accuracy.evaluation import ENSEMBLE, POOLED, Record
from hfi.benchmarks.accuracy.variants import LATENT_TRACER
from hfi.kernels.filters import Lowpass

Heading = tuple[str, ...]  # the lines above one column
_VARIANT_KEYS = ("method", "distance", "lowpass")  # `label` has those that vary


class Table(NamedTuple):
    title: str
    header: list[Heading]
    rows: list[list[str]]


def create_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    has_means = any(record["generators"] > 1 for record in report["means"])
    yield from _create_record_tables(report if has_means else {**report, "means": []})
    if has_means:
        for ae in dict.fromkeys(record["ae"] for record in report["means"]):
            yield _create_generator_table(report["detection"], report["means"], ae)
        single_ae_means = [record for record in report["means"] if record["ae"] != ENSEMBLE]
        yield _create_rank_table(single_ae_means)
        yield from _create_gaussian_tables(single_ae_means)
    if report["tracing"]:
        yield _create_tracing_table(report["tracing"], report["settings"]["tracer_steps"])


def _create_record_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    rate_note = f"at a false positive rate of {report['fpr']:g}; 95% intervals"
    for section, title in {
        "detection": f"Detection (positive class: generated; detected {rate_note})",
        "means": "Mean over generators (the paper's Mean, and its average rank; 95% intervals)",
        "pairs": f"Model a against model b (positive class: a; detected {rate_note})",
        "tracing": f"Tracing, under a's autoencoder (positive class: a; detected {rate_note})",
        "attribution": "Attribution (the autoencoder that best explains each image)",
        "verdicts": f"Verdicts (false positive rate {report['verdict_fpr']}; 95% intervals)",
    }.items():
        if records := report[section]:
            keys = [key for key in records[0] if key not in _VARIANT_KEYS]
            header: list[Heading] = [("method" if key == "label" else key,) for key in keys]
            yield Table(title, header, [[_format_cell(k, r[k]) for k in keys] for r in records])


def _format_cell(key: str, value: Any) -> str:
    match value:
        case dict():
            return ", ".join(f"{name}: {count}" for name, count in value.items())
        case list():
            return "{:.3f} [{:.3f}, {:.3f}]".format(*value)
        case float():
            return f"{value:+.5f}" if key == "threshold" else f"{value:.2f}"
        case None:
            return "too few"
    return f"{POOLED}, pooled" if (key, value) == ("generator", POOLED) else str(value)


def _create_generator_table(detection: Sequence[Record], means: Sequence[Record], ae: str) -> Table:
    records = [r for r in (*detection, *means) if r["ae"] == ae and r.get("generator") != POOLED]
    if ae == ENSEMBLE:
        title, names = "AUPR of the ensemble (as the paper's Tables 3 to 5, 7, 8 and 12)", ["aupr"]
    else:
        title, names = f"AUROC/AUPR under {ae} (as the paper's Tables 10 and 11)", ["auroc", "aupr"]
    cells = (
        (
            _get_row_label(r),
            (r.get("generator", "Mean"), _format_counts(r)),
            _format_metrics(r, names),
        )
        for r in records
    )
    return _pivot_cells(title, "method", cells)


def _create_rank_table(means: Sequence[Record]) -> Table:
    cells = (
        (_get_row_label(r), (f"AE: {r['ae']}", name), text)
        for r in means
        for name, text in {
            "Mean": _format_metrics(r, ["auroc", "aupr"]),
            "Avg Rank": f"{r['auroc_rank']:.2f}/{r['aupr_rank']:.2f}",
        }.items()
    )
    title = f"AUROC/AUPR, {_describe_mean(means[0])} (as the paper's Tables 1 and 2)"
    return _pivot_cells(title, "method", cells)


def _create_gaussian_tables(means: Sequence[Record]) -> Iterator[Table]:
    """Yield a table of sigma against k wherever records differ only in their Gaussian filter."""
    groups = defaultdict(list)
    for r in means:
        if r["lowpass"] and (lowpass := Lowpass.parse_spec(r["lowpass"])).kind == "gaussian":
            groups[r["method"], r["distance"], r["condition"]].append((lowpass, r))
    for names, entries in groups.items():
        if len({lowpass for lowpass, _ in entries}) > 1:
            cells = (
                (
                    f"{lowpass.sigma:g}",
                    (f"AE: {r['ae']}", f"k={lowpass.k}"),
                    _format_metrics(r, ["aupr"]),
                )
                for lowpass, r in entries
            )
            subject = f"{', '.join(names)}, {_describe_mean(entries[0][1])}"
            yield _pivot_cells(f"AUPR of {subject} (as the paper's Table 6)", "sigma", cells)


def _create_tracing_table(tracing: Sequence[Record], tracer_steps: int | None) -> Table:
    suffixes = {LATENT_TRACER.method: f", {tracer_steps} steps"}
    cells = (
        (
            _get_row_label(r) + suffixes.get(r["method"], ""),
            (f"M1: {r['a']}", f"AE: {r['ae']}", f"M2: {r['b']}", _format_counts(r)),
            f"{r['aupr'][0]:.4f}",
        )
        for r in tracing
    )
    title = "AUPR of M1's images against M2's, under M1's autoencoder (as the paper's Table 9)"
    return _pivot_cells(title, "method", cells)


def _pivot_cells(title: str, row_heading: str, cells: Iterable[tuple[str, Heading, str]]) -> Table:
    """Arrange (row label, column heading, text) cells in order of first appearance."""
    texts = {(label, heading): text for label, heading, text in cells}
    labels, headings = (list(dict.fromkeys(keys)) for keys in zip(*texts, strict=True))
    rows = [[label, *(texts.get((label, h), "-") for h in headings)] for label in labels]
    return Table(title, [(row_heading,), *headings], rows)


def _get_row_label(record: Record) -> str:
    label, condition = record["label"], record["condition"]
    return str(label) if condition == "clean" else f"{label}, {condition}"


def _format_metrics(record: Record, names: Sequence[str]) -> str:
    return "/".join(f"{record[name][0]:.3f}" for name in names)


def _format_counts(record: Record) -> str:
    return f"{record['positives']} vs {record['negatives']}"


def _describe_mean(record: Record) -> str:
    return (
        f"mean over {record['generators']} generators: "
        f"{record['positives']} generated and {record['negatives']} real images"
    )
