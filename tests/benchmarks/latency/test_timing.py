"""The benchmark's grouping and comparison logic. No test here asserts a speed."""

from hfi.benchmarks.latency import implementations
from hfi.benchmarks.latency.timing import Timing, compute_speedup, group_implementations


def test_compute_speedup_excludes_scores_outside_tolerance():
    def create_timing(name, kind, seconds, error):
        return Timing(name, kind, {1: [seconds]}, score_error=error)

    rows = [
        create_timing("a", "ours", 1, 1e-3),
        create_timing("b", "ours", 2, 0),
        create_timing("c", "peer", 6, 1e-6),
    ]
    rows += [create_timing("d", "peer", 3, float("nan")), create_timing("e", "peer", 9, 0)]
    assert compute_speedup(rows, 1e-5) == {"ours": "b", "peer": "c", "ratio": 3}


def test_group_implementations_isolates_each_on_gpu():
    rows = implementations.list_interfaces()
    assert group_implementations(rows, on_gpu=True) == [[row] for row in rows]
    assert [row.kind for row in group_implementations(rows, on_gpu=False)[0]] == ["ours", "ours"]
