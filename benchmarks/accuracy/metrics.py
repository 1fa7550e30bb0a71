"""Binary classification metrics. The positive class is the one that should score lower."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest, bootstrap, mannwhitneyu, rankdata

_BOOTSTRAP_RESAMPLE_COUNT = 500
# Describes the three numbers of each metric in report.json.
INTERVAL_FIELDS = ["value", "low end of its 95% interval", "high end of its 95% interval"]


def create_labeled_scores(
    positive: Any, negative: Any
) -> tuple[NDArray[np.int_], NDArray[np.float64]]:
    """Return scikit-learn's `y_true` and `y_score`, which is high for the positive class."""
    return np.repeat([1, 0], [len(positive), len(negative)]), -np.concatenate([positive, negative])


def compute_auroc_and_aupr(positive: Any, negative: Any, axis: int = -1) -> NDArray[np.float64]:
    """Return AUROC, and AUPR as average precision, along the last axis.

    scikit-learn gives the same values but is not vectorized, so a bootstrap would take seconds.
    """
    positive_count = np.shape(positive)[-1]
    pair_count = positive_count * np.shape(negative)[-1]
    auroc = mannwhitneyu(negative, positive, axis=axis, method="asymptotic").statistic / pair_count
    ranks = rankdata(np.concatenate([positive, negative], axis), "max", axis=axis)
    flagged_counts = ranks[..., :positive_count]
    return np.array([auroc, (rankdata(positive, "max", axis=axis) / flagged_counts).mean(axis)])


def estimate_rate(count: int, total: int) -> list[float]:
    test = binomtest(count, total)
    return [float(test.statistic), *map(float, test.proportion_ci())]


def compute_metrics(
    positive: Sequence[float], negative: Sequence[float], fpr: float
) -> dict[str, Any]:
    """Return each metric as `INTERVAL_FIELDS`. `threshold` is None with under 1/fpr negatives."""
    threshold = detected = None
    if max_false_positives := int(fpr * len(negative) + 1e-9):
        threshold = float(np.sort(negative)[max_false_positives])
        detected = estimate_rate(int(np.less(positive, threshold).sum()), len(positive))
    return {
        "positives": len(positive),
        "negatives": len(negative),
        **_estimate_auroc_and_aupr([positive, negative], compute_auroc_and_aupr),
        "detected": detected,
        "threshold": threshold,
    }


def compute_mean_metrics(
    comparisons: Sequence[tuple[Sequence[float], Sequence[float]]],
) -> dict[str, Any]:
    """Return the unweighted mean AUROC and AUPR of several (positive, negative) comparisons.

    Negatives that several comparisons share are resampled once, since their errors are correlated.
    """
    positives = [positive for positive, _ in comparisons]
    negatives = list(dict.fromkeys(tuple(negative) for _, negative in comparisons))
    negative_indices = [len(positives) + negatives.index(tuple(n)) for _, n in comparisons]

    def compute_means(*samples: Any, axis: int = -1) -> NDArray[np.float64]:
        values = [
            compute_auroc_and_aupr(samples[positive_index], samples[negative_index], axis)
            for positive_index, negative_index in enumerate(negative_indices)
        ]
        return np.asarray(np.mean(values, 0))

    return {
        "positives": sum(map(len, positives)),
        "negatives": sum(map(len, negatives)),
        **_estimate_auroc_and_aupr([*positives, *negatives], compute_means),
    }


def compute_average_ranks[Key](metric_values: Iterable[Mapping[Key, float]]) -> dict[Key, float]:
    """Return each key's mean rank over the mappings. The highest value has rank 1.

    Tied keys share the mean of their ranks.
    """
    ranks = defaultdict(list)
    for values in metric_values:
        # Equal metrics can differ in their last bits, with the order of summation.
        negated_values = -np.round(list(values.values()), 12)
        for key, rank in zip(values, rankdata(negated_values), strict=True):
            ranks[key].append(rank)
    return {key: fmean(key_ranks) for key, key_ranks in ranks.items()}


def _estimate_auroc_and_aupr(
    samples: Sequence[Sequence[float]], statistic: Callable[..., NDArray[np.float64]]
) -> dict[str, list[float]]:
    """Return both values of `statistic` as `INTERVAL_FIELDS`. Each sample is resampled alone."""
    values = statistic(*samples)
    low, high = np.zeros(2), np.ones(2)  # a sample of one image has no variance estimate
    if min(map(len, samples)) > 1:
        low, high = bootstrap(
            samples,
            statistic,
            n_resamples=_BOOTSTRAP_RESAMPLE_COUNT,
            batch=50,
            method="percentile",
            rng=0,
        ).confidence_interval
    # Resampling creates ties, which can put a small sample's whole interval above its AUPR.
    auroc, aupr = np.transpose([values, np.minimum(low, values), np.maximum(high, values)]).tolist()
    return {"auroc": auroc, "aupr": aupr}
