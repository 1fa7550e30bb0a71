"""Measures how well each variant and autoencoder separates the scores of labeled images."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from hfi import Row
from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.datasets import Task
from hfi.benchmarks.accuracy.metrics import (
    compute_auroc_and_aupr,
    compute_average_ranks,
    compute_mean_metrics,
    compute_metrics,
    estimate_rate,
)
from hfi.benchmarks.accuracy.pairs import Pair
from hfi.benchmarks.accuracy.variants import LATENT_TRACER, Variant
from hfi.detection.calibration import NullDistribution
from hfi.detection.scorer import Floats

ENSEMBLE, POOLED = "ensemble", "all generators"
Rows = dict[tuple[Condition, Variant], dict[str, Row]]  # the inner key is the file
Record = dict[str, Any]  # one result in report.json


def list_task_files(tasks: Sequence[Task]) -> list[str]:
    return list(dict.fromkeys(file for task in tasks for file in (*task.real, *task.generated)))


def add_pooled_task(tasks: Sequence[Task]) -> list[Task]:
    if len(tasks) == 1:
        return list(tasks)
    generated = tuple(file for task in tasks for file in task.generated)
    return [
        *tasks,
        Task(POOLED, generated, tuple({file: 0 for task in tasks for file in task.real})),
    ]


def get_scores(rows: Mapping[str, Row], files: Sequence[str], ae: str = ENSEMBLE) -> list[float]:
    valid_rows = [rows[file] for file in files if not rows[file].error]
    return [row.score if ae == ENSEMBLE else row.per_ae[ae]["score"] for row in valid_rows]


def get_record_keys(condition: Condition, variant: Variant) -> Record:
    return {"condition": str(condition), **variant._asdict()}


def _add_ensemble(labels: Sequence[str]) -> list[str]:
    return [*labels, ENSEMBLE] if len(labels) > 1 else list(labels)


def _get_comparisons(
    tasks: Sequence[Task], rows: Mapping[str, Row], ae: str
) -> dict[str, tuple[list[float], list[float]]]:
    """Return the generated and real scores of each task that has both."""
    comparisons = {
        task.name: (get_scores(rows, task.generated, ae), get_scores(rows, task.real, ae))
        for task in tasks
    }
    return {name: scores for name, scores in comparisons.items() if all(scores)}


def evaluate_detection(
    tasks: Sequence[Task], rows: Rows, labels: Sequence[str], fpr: float
) -> Iterator[Record]:
    """Compare each generator with its real images. Generated is the positive class."""
    for key, task, ae in product(rows, add_pooled_task(tasks), _add_ensemble(labels)):
        for name, scores in _get_comparisons([task], rows[key], ae).items():
            keys = get_record_keys(*key) | {"generator": name, "ae": ae}
            yield keys | compute_metrics(*scores, fpr)


def evaluate_means(tasks: Sequence[Task], rows: Rows, labels: Sequence[str]) -> Iterator[Record]:
    """Average AUROC and AUPR over the generators, and likewise each variant's rank by them."""
    for condition, ae in product(dict.fromkeys(key[0] for key in rows), _add_ensemble(labels)):
        comparisons = {
            variant: _get_comparisons(tasks, rows_by_file, ae)
            for (row_condition, variant), rows_by_file in rows.items()
            if row_condition == condition
        }
        metrics_by_task = [
            {
                variant: compute_auroc_and_aupr(*scores_by_task[task.name])
                for variant, scores_by_task in comparisons.items()
                if task.name in scores_by_task
            }
            for task in tasks
        ]
        auroc_ranks, aupr_ranks = (
            compute_average_ranks(
                {variant: values[index] for variant, values in metrics.items()}
                for metrics in metrics_by_task
            )
            for index in range(2)
        )
        for variant, scores_by_task in comparisons.items():
            if scores_by_task:
                yield {
                    **get_record_keys(condition, variant),
                    "ae": ae,
                    "generators": len(scores_by_task),
                    **compute_mean_metrics(list(scores_by_task.values())),
                    "auroc_rank": auroc_ranks[variant],
                    "aupr_rank": aupr_ranks[variant],
                }


def evaluate_pairs(pairs: Sequence[Pair], rows: Rows, fpr: float) -> Iterator[Record]:
    """Compare model A's images with model B's. A is the positive class."""
    for key, (a, b, ae) in product(rows, pairs):
        scores_a, scores_b = (get_scores(rows[key], task.generated, ae) for task in (a, b))
        if scores_a and scores_b:
            keys = get_record_keys(*key) | {"a": a.name, "b": b.name, "ae": ae}
            yield keys | compute_metrics(scores_a, scores_b, fpr)


def evaluate_attribution(
    tasks: Sequence[Task], rows: Rows, labels: Sequence[str]
) -> Iterator[Record]:
    """Count the images for which each autoencoder has the lowest standardized score."""

    def get_score_matrix(rows_by_file: Mapping[str, Row], files: Sequence[str]) -> Floats:
        return np.array([get_scores(rows_by_file, files, ae) for ae in labels], np.float32).T

    for (condition, variant), rows_by_file in rows.items():
        for task in tasks if len(labels) > 1 else ():
            if len(real_scores := get_score_matrix(rows_by_file, task.real)):
                null_distribution = NullDistribution(list(range(len(labels))), real_scores)
                best_counts = Counter(
                    null_distribution.compute_p_value(scores)[1]
                    for scores in get_score_matrix(rows_by_file, task.generated)
                )
                keys = get_record_keys(condition, variant) | {"generator": task.name}
                yield keys | {
                    "counts": {label: best_counts[index] for index, label in enumerate(labels)}
                }


def evaluate_verdicts(tasks: Sequence[Task], rows: Rows) -> Iterator[Record]:
    groups = {"photographs": add_pooled_task(tasks)[-1].real} | {t.name: t.generated for t in tasks}
    for (condition, variant), rows_by_file in rows.items():
        for name, files in groups.items() if variant != LATENT_TRACER else ():
            valid_rows = [rows_by_file[file] for file in files if not rows_by_file[file].error]
            counts = Counter(f"{row.verdict} {row.family or ''}".strip() for row in valid_rows)
            keys = get_record_keys(condition, variant) | {"images": name}
            generated_count = sum(row.verdict == "generated" for row in valid_rows)
            generated_rate = estimate_rate(generated_count, len(valid_rows)) if valid_rows else None
            yield keys | {"counts": dict(sorted(counts.items())), "generated": generated_rate}
