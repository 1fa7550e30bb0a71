import json

import numpy as np
import pandas
import pytest
import torch

from hfi import Result, Row
from hfi.result import COLUMNS
from tests.support.images import create_image


def test_result_converts_to_data_frame_and_provides_masks(engine):
    result = engine.score([create_image(), b"bad"], on_error="report")
    frame = pandas.DataFrame(result)
    assert list(frame.columns.drop("per_ae")) == list(COLUMNS)
    assert frame.score[0] == result.score[0]
    assert result.verdict == ["inconclusive", None]
    assert (result.verdict == "inconclusive").tolist() == [True, False]
    assert (result.verdict != "inconclusive").tolist() == [False, True]
    mixed = Result.from_rows([Row(verdict="generated"), Row(), Row.from_error("x")], [], [])
    assert mixed.generated.tolist() == [True, False, False]


ROWS = [
    Row(0.25, "a", "generated", per_ae={"a": {"score": 0.25}}),
    Row.from_error("truncated"),
    Row(0.5, "a", per_ae={"a": {"score": 0.5}}),
]
RESULT = Result.from_rows(ROWS, ["a"], ["score"])


def test_records_are_strict_json(make_engine):
    images = [create_image(), b"bad"]  # the first is too small for a p-value
    result = make_engine(verdict=True).score(images, on_error="report")
    records = result.to_records()
    assert json.loads(json.dumps(records, allow_nan=False)) == records
    assert [record["score"] for record in records] == [result.score[0], None]


@pytest.mark.parametrize(
    ("index", "expected_indices"),
    [
        (slice(None, None, -2), [2, 0]),
        (slice(5, None), []),
        (RESULT.generated, [0]),
        (RESULT.verdict != "generated", [1, 2]),
        (RESULT.score > 1, []),
        ([False, True, True], [1, 2]),
        (pandas.Series([True, False, True]), [0, 2]),
        (np.argsort(-RESULT.score), [2, 0, 1]),
        ([-1, 0, 0], [2, 0, 0]),
        (torch.tensor([1]), [1]),
        ([], []),
    ],
)
def test_selection_is_a_result_with_matching_columns(index, expected_indices):
    selection = RESULT[index]
    assert list(selection) == [ROWS[i] for i in expected_indices]
    np.testing.assert_array_equal(selection.score, RESULT.score[expected_indices])
    np.testing.assert_array_equal(selection.per_ae["a"]["score"], selection.score)
    assert selection.error == [ROWS[i].error for i in expected_indices]
    assert len(pandas.DataFrame(selection)) == len(expected_indices)


@pytest.mark.parametrize("index", [2, -1, np.int64(2), np.array(2)])
def test_integer_selects_a_row(index):
    assert RESULT[index] is ROWS[2]


@pytest.mark.parametrize(
    ("index", "error_type"),
    [
        (3, IndexError),
        ([3], IndexError),
        ([True, False], IndexError),
        ("score", TypeError),
        ([0.5], TypeError),
        ([[0]], TypeError),
    ],
)
def test_invalid_index_is_rejected(index, error_type):
    with pytest.raises(error_type):
        RESULT[index]
