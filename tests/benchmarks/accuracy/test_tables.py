import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from hfi import Row
from hfi.benchmarks.accuracy import metrics
from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.datasets import Task
from hfi.benchmarks.accuracy.pairs import list_tracing_pairs
from hfi.benchmarks.accuracy.report import create_report
from hfi.benchmarks.accuracy.tables import create_tables
from hfi.benchmarks.accuracy.variants import list_variants


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(metrics, "_BOOTSTRAP_RESAMPLE_COUNT", 10)


def evaluate_scores(scores_by_variant, trace=()):
    """Each variant's scores are {directory: [score or None]}, under one autoencoder, `vae`."""
    directories = next(iter(scores_by_variant.values()))
    files = {
        name: tuple(f"{name}/{i}" for i in range(len(directories[name]))) for name in directories
    }
    tasks = [Task(name, files[name], files.get("real", ())) for name in files if name != "real"]
    rows = {
        (Condition(), variant): {
            file: Row.from_error("unreadable")
            if score is None
            else Row(score, per_ae={"vae": {"score": score}})
            for name in files
            for file, score in zip(files[name], scores[name], strict=True)
        }
        for variant, scores in scores_by_variant.items()
    }
    pairs = list_tracing_pairs(trace, tasks, ["vae"])
    report = create_report(tasks, rows, ["vae"], [], pairs, 0.05, None)
    return report | {"settings": {"tracer_steps": 100}}


def find_table(report, title):
    (table,) = (table for table in create_tables(report) if title in table.title)
    return table


def test_mean_and_pooled_aupr_differ_and_are_labeled():
    rng = np.random.default_rng(0)
    real = rng.normal(0, 1, 40)
    generated = {f"g{i}": rng.normal(shift, 1, 40) for i, shift in enumerate([-4] * 6 + [0] * 3)}
    (variant,) = list_variants(["hfi"], ["lpips2"], ["gaussian"])
    report = evaluate_scores({variant: {"real": real, **generated}})

    def compute_aupr(positive):
        return average_precision_score(*metrics.create_labeled_scores(positive, real))

    expected_mean = np.mean([compute_aupr(scores) for scores in generated.values()])
    expected_pooled = compute_aupr(np.concatenate(list(generated.values())))
    assert expected_pooled - expected_mean > 0.1
    (mean,), pooled = report["means"], report["detection"][-1]
    assert (mean["aupr"][0], pooled["aupr"][0]) == pytest.approx((expected_mean, expected_pooled))
    assert (mean["generators"], mean["positives"], mean["negatives"]) == (9, 360, 40)
    assert "all generators, pooled" in find_table(report, "Detection").rows[-1]
    table = find_table(report, "Tables 10 and 11")
    assert table.header[-1] == ("Mean", "360 vs 40")
    assert table.rows[0][-1].endswith(f"/{expected_mean:.3f}")


def test_rank_table_has_means_and_ranks_without_unreadable_generator():
    aeroblade, hfi = list_variants(["aeroblade", "hfi"], ["lpips2"], ["gaussian"])
    shared = {"real": [1, 3], "tied": [0, 0], "unreadable": [None]}
    report = evaluate_scores({aeroblade: shared | {"a": [0, 2]}, hfi: shared | {"a": [0, 0]}})
    table = find_table(report, "Tables 1 and 2")
    assert "mean over 2 generators: 4 generated and 2 real images" in table.title
    assert table.header == [("method",), ("AE: vae", "Mean"), ("AE: vae", "Avg Rank")]
    assert table.rows == [
        ["aeroblade", "0.875/0.917", "1.75/1.75"],
        ["hfi", "1.000/1.000", "1.25/1.25"],
    ]


def test_gaussian_table_has_sigma_in_rows_and_k_in_columns():
    lowpasses = [
        "gaussian:k=3,sigma=0.5",
        "gaussian:k=3,sigma=1.1",
        "gaussian:k=5,sigma=1.1",
        "box",
    ]
    variants = list_variants(["hfi"], ["lpips"], lowpasses)
    report = evaluate_scores(
        {
            variant: {"real": [1, 3, 5], "a": [2 * i], "b": [2 * i]}
            for i, variant in enumerate(variants)
        }
    )
    table = find_table(report, "Table 6")
    assert table.header == [("sigma",), ("AE: vae", "k=3"), ("AE: vae", "k=5")]
    assert table.rows == [["0.5", "1.000", "-"], ["1.1", "0.500", "0.333"]]


def test_tracing_table_needs_no_real_images_and_has_m1_as_positive_class():
    tracer, hfi = list_variants(["latent-tracer", "hfi"], ["lpips2"], ["gaussian"])
    report = evaluate_scores(
        {tracer: {"a": [0], "b": [1, 2], "c": [3]}, hfi: {"a": [3], "b": [1, 2], "c": [0]}},
        trace=["a=vae"],
    )
    assert report["detection"] == report["means"] == []
    table = find_table(report, "Table 9")
    assert table.header[1:] == [
        ("M1: a", "AE: vae", "M2: b", "1 vs 2"),
        ("M1: a", "AE: vae", "M2: c", "1 vs 1"),
    ]
    assert table.rows == [
        ["latent-tracer, 100 steps", "1.0000", "1.0000"],
        ["hfi", "0.3333", "0.5000"],
    ]
