import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from hfi.benchmarks.accuracy.metrics import (
    compute_auroc_and_aupr,
    compute_average_ranks,
    compute_mean_metrics,
    compute_metrics,
    create_labeled_scores,
)


def test_compute_metrics_matches_known_values():
    result = compute_metrics([1, 2, 5], [3, 4, 6, 7], fpr=0.25)
    assert result["auroc"][0] == pytest.approx(10 / 12)
    assert result["aupr"][0] == pytest.approx((1 + 1 + 3 / 5) / 3)
    assert result["detected"][0] == pytest.approx(2 / 3)
    assert compute_metrics([1, 2, 5], [3, 4, 6, 7], fpr=0.5)["detected"][0] == 1
    assert result["threshold"] == 4
    too_few = compute_metrics([1, 1], [1, 1], fpr=0.1)
    assert (too_few["auroc"], too_few["detected"]) == ([0.5, 0.5, 0.5], None)


def test_auroc_and_aupr_match_scikit_learn_with_ties():
    rng = np.random.default_rng(1)
    low, high = rng.normal(0, 1, (3, 80)).round(1), rng.normal(1, 1, (3, 60)).round(1)
    for (auroc, aupr), pair in zip(
        compute_auroc_and_aupr(low, high).T, map(create_labeled_scores, low, high), strict=True
    ):
        assert [auroc, aupr] == pytest.approx(
            [roc_auc_score(*pair), average_precision_score(*pair)]
        )


@pytest.mark.parametrize("shift", [-3, 0, 3])
def test_confidence_interval_contains_estimate(shift):
    rng = np.random.default_rng(0)
    for count in (1, 3, 8, 20):
        result = compute_metrics(rng.normal(shift, 1, count), rng.normal(0, 1, count), 0.05)
        for value, low, high in (result[name] for name in ("auroc", "aupr")):
            assert low <= value <= high


def test_mean_interval_does_not_average_out_shared_negatives():
    rng = np.random.default_rng(0)
    negative = rng.normal(1, 1, 10)
    positives = rng.normal(0, 1, (4, 60))
    shared = compute_mean_metrics([(positive, negative) for positive in positives])
    separate = compute_mean_metrics([(p, rng.permutation(negative)) for p in positives])
    assert (shared["negatives"], separate["negatives"]) == (10, 40)
    assert shared["auroc"][0] == separate["auroc"][0]
    assert np.ptp(shared["auroc"]) > 1.5 * np.ptp(separate["auroc"])


def test_average_ranks_match_the_paper():
    # AUROC under SDv2-base in Table 10, by generator. Table 1 has the ranks.
    aurocs = [
        (0.800, 0.856, 0.883, 0.921),
        (0.905, 0.979, 0.987, 0.993),
        (0.976, 0.988, 0.993, 0.995),
        (0.981, 0.985, 0.996, 0.998),
        (0.819, 0.807, 0.885, 0.860),
        (0.823, 0.810, 0.891, 0.867),
        (0.627, 0.725, 0.810, 0.861),
        (0.838, 0.833, 0.888, 0.891),
    ]
    ranks = compute_average_ranks(dict(enumerate(values)) for values in aurocs)
    assert list(ranks.values()) == [3.625, 3.375, 1.75, 1.25]


def test_values_that_differ_by_rounding_share_their_rank():
    assert compute_average_ranks([{"a": 0.1 + 0.2, "b": 0.3, "c": 0}]) == {
        "a": 1.5,
        "b": 1.5,
        "c": 3,
    }
