import numpy as np
import pytest

from hfi.kernels.cpu.texture import compute_cell_sums, find_longest_run, select_by_rank


@pytest.mark.parametrize("max_value", [3, 765])
@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (17, 8), (41, 75)])
def test_cell_sums_match_numpy(shape, max_value):
    gray = np.random.default_rng(0).integers(0, max_value + 1, shape, np.int16)
    down, across, up, back = (
        np.roll(gray, step, axis) - gray for step in (-1, 1) for axis in (0, 1)
    )
    laplacian, gradient = abs(down + across + up + back), abs(down) + abs(across)
    detail = np.round(64 * np.log1p(gradient / 3))
    statistics = [gray >= 0, down == 0, across == 0, laplacian >= 6, laplacian, gradient, detail]
    sampled = np.zeros((*shape, 7))
    sampled[1:-1:3, 1:-1] = np.stack(statistics, -1)[1:-1:3, 1:-1]
    table = compute_cell_sums(gray)
    assert table.shape[:2] == tuple(-(-length // 8) + 1 for length in shape)
    for row, column in np.ndindex(table.shape[:2]):
        assert np.array_equal(table[row, column], sampled[: 8 * row, : 8 * column].sum((0, 1)))


@pytest.mark.parametrize("max_value", [0, 5, 765, 32767])
def test_select_by_rank_matches_sorting(max_value):
    values = np.random.default_rng(0).integers(0, max_value + 1, 100).astype(np.int16)
    assert [select_by_rank(values, rank) for rank in range(100)] == sorted(values)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [([9, 0], (0, 0)), ([10, 10], (0, 2)), ([10, 9, 10], (0, 1)), ([10, 0, 10, 10, 9], (2, 4))],
)
def test_find_longest_run_returns_first_longest(ranges, expected):
    lines = np.zeros((len(ranges), 6), np.int16)
    lines[:, 4] = ranges
    assert find_longest_run(lines[:, ::2], 9) == expected
