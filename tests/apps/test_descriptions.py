from dataclasses import replace

import pytest

from hfi import Row
from hfi.apps.descriptions import describe_row, get_row_notes
from hfi.result import describe_declaration


def test_descriptions_name_the_deciding_frame_and_count_the_skipped_ones():
    row = Row(verdict="generated", family="sd2", p_value=1e-9)
    row = replace(row, frame_index=13, frame_count=24, skipped_frame_count=8)
    assert get_row_notes(row.record()) == ["frame 14 of 24", "8 not tested"]
    assert "number 14. 8 of them" in dict(describe_row(row, ("sd2",), 0.001).facts)["Frames"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (Row(declared="NovelAI", declared_certainty="stated"), "says it is generated"),
        (Row(declared="NovelAI", declared_certainty="possible"), "says it may be generated"),
        (Row(edited_with="Firefly"), "says it was edited with AI"),
    ],
)
def test_headline_distinguishes_generated_edited_and_weak_labels(row, expected):
    description = describe_row(row, ("sd2",), 0.001)
    assert description.headline == f"Its own metadata {expected}"
    assert description.category == "declared"


def test_non_detection_names_the_known_generators_and_does_not_suggest_a_real_image():
    row = Row(verdict="not_detected", p_value=0.9)
    facts = dict(describe_row(row, ("sd2", "flux"), 0.001).facts)
    assert facts["Looked for"] == "Only the marks of: Stable Diffusion 1 and 2; FLUX.1."
    assert "real" not in facts["Evidence"]
    assert "other generators mostly get this same result" in facts["Keep in mind"]
    assert "Not tested" not in facts
    row = replace(row, reason="not tested with flux: too small or too little detail")
    assert "Not tested" in dict(describe_row(row, ("sd2", "flux"), 0.001).facts)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [(None, "SDXL."), ("found after mirroring it", "SDXL, found after mirroring it.")],
)
def test_detection_mentions_an_inverted_edit_only_if_there_is_one(reason, expected):
    row = Row(verdict="generated", family="sdxl", p_value=1e-9, reason=reason, declared="A")
    description = describe_row(row, ("sdxl",), 0.001)
    assert description.facts[0] == ("Evidence", f"The mark of {expected}")
    assert description.category == "generated"
    assert "autoencoder" not in str(description)


def test_score_is_hidden_only_if_the_verdict_tested_no_tile():
    cases = [(Row(reason="too small"), 0.001), (Row(p_value=0.5), 0.001), (Row(), None)]
    assert [describe_row(row, (), fpr).shows_score for row, fpr in cases] == [False, True, True]


def test_row_notes_give_the_declaration_once():
    declaration = describe_declaration("NovelAI", "stated", None)
    row = Row(declared="NovelAI", declared_certainty="stated")
    assert get_row_notes(row.record()) == [declaration]
    assert get_row_notes(replace(row, reason=declaration).record()) == [declaration]
    generated_row = replace(row, verdict="generated", reason="resized")
    assert get_row_notes(generated_row.record()) == ["resized", declaration]
