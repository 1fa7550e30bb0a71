"""Assembles report.json, and writes it with scores.jsonl."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hfi.benchmarks.accuracy import evaluation
from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.datasets import Task
from hfi.benchmarks.accuracy.metrics import INTERVAL_FIELDS
from hfi.benchmarks.accuracy.pairs import Pair
from hfi.common.files import write_atomically

_FIELD_DESCRIPTIONS = {
    **dict.fromkeys(("auroc", "aupr", "detected", "generated"), INTERVAL_FIELDS),
    "threshold": "a score below it is flagged; it flags `fpr` of the negatives, or slightly fewer",
    "detected_is": "the fraction of the positives that `threshold` flags",
    "generated_is": "the fraction of the images with that verdict, at `verdict_fpr`",
    "null": "too few negatives to measure `fpr`; for `distance` and `lowpass`, not used",
    "label": "`method`, with `distance` and `lowpass` where the evaluation has several",
    evaluation.POOLED: "all generated images as one class, which is not the paper's Mean",
    "means": "the paper's Mean: the unweighted average of each generator's metric",
    **dict.fromkeys(
        ("auroc_rank", "aupr_rank"), "the label's rank, averaged over the generators; 1 is best"
    ),
    "tracing": "model a against model b, under the autoencoder that --trace assigns to a",
}


def create_report(
    tasks: Sequence[Task],
    rows: evaluation.Rows,
    labels: Sequence[str],
    pairs: Sequence[Pair],
    tracing_pairs: Sequence[Pair],
    fpr: float,
    verdict_fpr: float | None,
) -> dict[str, Any]:
    clean_rows = {key: value for key, value in rows.items() if key[0] == Condition()}
    return {
        "positive_class": "generated; in pairs and tracing, model a",
        "meanings": _FIELD_DESCRIPTIONS,
        "fpr": fpr,
        "verdict_fpr": verdict_fpr,
        "errors": {
            file: row.error
            for rows_by_file in rows.values()
            for file, row in rows_by_file.items()
            if row.error
        },
        "detection": list(evaluation.evaluate_detection(tasks, rows, labels, fpr)),
        "means": list(evaluation.evaluate_means(tasks, rows, labels)),
        "attribution": list(evaluation.evaluate_attribution(tasks, rows, labels)),
        "pairs": list(evaluation.evaluate_pairs(pairs, clean_rows, fpr)),
        "tracing": list(evaluation.evaluate_pairs(tracing_pairs, rows, fpr)),
        "verdicts": list(evaluation.evaluate_verdicts(tasks, rows)) if verdict_fpr else [],
    }


def write_results(output_directory: Path, report: dict[str, Any], rows: evaluation.Rows) -> None:
    with write_atomically(output_directory / "report.json") as partial_path:
        partial_path.write_text(json.dumps(report, indent=1))
    with (
        write_atomically(output_directory / "scores.jsonl") as partial_path,
        partial_path.open("w") as file,
    ):
        for key, rows_by_path in rows.items():
            keys = evaluation.get_record_keys(*key)
            for path, row in rows_by_path.items():
                print(json.dumps({"path": path} | keys | row.record()), file=file)
