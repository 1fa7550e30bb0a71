"""Describes a row for non-programmers, in the page and the report."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hfi import Row
from hfi.apps.escaping import escape_unprintable
from hfi.result import Verdict, describe_declaration

MIN_VALIDATED_FPR = 0.01  # the lowest false positive rate that was validated on real images
_MIN_DISPLAYED_P_VALUE = 0.001  # smaller p-values are too far extrapolated to display
_FAMILY_NAMES = {
    "sd1": "Stable Diffusion 1",
    "sd2": "Stable Diffusion 1 and 2",
    "sdxl": "SDXL",
    "sd3": "Stable Diffusion 3.5",
    "minisd": "miniSD",
    "kandinsky": "Kandinsky 2",
    "flux": "FLUX.1",
    "flux2": "FLUX.2",
    "qwen": "Qwen-Image",
    "qwen21": "Qwen-Image 2.1",
    "wan": "Wan 2.1",
    "wan22": "Wan 2.2",
    "sana": "SANA 1.1",
    "sana10": "SANA 1.0",
    "taesd": "Stable Diffusion 1 and 2 previews",
    "taesdxl": "SDXL previews",
    "taesd3": "Stable Diffusion 3 previews",
    "taef1": "FLUX.1 previews",
}
_DECLARATION_PREFIXES = {
    "stated": "It names",
    "possible": "It says it may have been made with",
    "suspected": "It says it is suspected to have been made with",
}


@dataclass(frozen=True)
class RowDescription:
    headline: str
    facts: list[tuple[str, str]]  # (label, text)
    category: Verdict | Literal["declared", "error"]  # "declared": only the metadata indicates AI
    shows_score: bool  # False if the verdict found no testable tile, so the score would mislead


def get_family_name(label: str) -> str:
    """Return the display name. An autoencoder that was given by path loses its directories."""
    return escape_unprintable(_FAMILY_NAMES.get(label, label.rstrip("/").rpartition("/")[2]))


def format_family_names(labels: tuple[str, ...]) -> str:
    return "; ".join(map(get_family_name, labels))


def describe_row(row: Row, autoencoders: tuple[str, ...], fpr: float | None) -> RowDescription:
    if row.error or row.verdict is None:
        facts = [("Why", _format_sentence(str(row.error)))]
        return RowDescription("Could not be checked", facts, "error", shows_score=False)
    is_declared = row.verdict == "inconclusive" and bool(row.declared or row.edited_with)
    if row.verdict == "generated":
        headline = "Made or reworked by an AI image generator"
        evidence = [f"the mark of {get_family_name(str(row.family))}", row.reason]
        facts = [
            ("Evidence", _format_sentence(", ".join(filter(None, evidence)))),
            ("How sure", _describe_detection(row.p_value)),
        ]
        caveat = (
            "Many products leave this same mark, so it does not name the product. A real "
            "photograph that was retouched or enlarged with one of them has it too."
        )
    elif row.verdict == "not_detected":
        headline = "No generator's mark was found"
        facts = [
            ("Looked for", f"Only the marks of: {format_family_names(autoencoders)}."),
            ("Evidence", _describe_non_detection(row.p_value, fpr)),
        ]
        if row.reason:  # not quoted, since an autoencoder's label can be a path
            facts.insert(1, ("Not tested", "It is too small or too plain for some of these."))
        caveat = (
            "This does not show that the picture is real. Pictures from other generators mostly "
            "get this same result, and cropping, heavy shrinking or compression can hide a mark."
        )
    else:
        headline, reason = "Cannot tell from the pixels", row.reason or "verdicts are turned off"
        if is_declared:
            headline = _get_metadata_headline(row)
            reason = reason if fpr is None else "they do not confirm it"
        facts = [("The pixels" if is_declared else "Why", _format_sentence(reason))]
        caveat = "This is no evidence from the pixels either way."
    if row.frame_count > 1:
        facts.append(("Frames", _describe_frames(row)))
    return RowDescription(
        headline,
        [*facts, ("Metadata", _describe_metadata(row)), ("Keep in mind", caveat)],
        "declared" if is_declared else row.verdict,
        shows_score=fpr is None or not math.isnan(row.p_value),
    )


def _get_metadata_headline(row: Row) -> str:
    if not row.declared:
        return "Its own metadata says it was edited with AI"
    if row.declared_certainty in ("possible", "suspected"):
        return "Its own metadata says it may be generated"
    return "Its own metadata says it is generated"


def _describe_metadata(row: Row) -> str:
    sentences = []
    if row.declared:
        prefix = _DECLARATION_PREFIXES[row.declared_certainty or "stated"]
        sentences.append(f"{prefix} {escape_unprintable(row.declared)}.")
    if row.edited_with:
        sentences.append(
            f"It says it was edited, or partly made, with {escape_unprintable(row.edited_with)}."
        )
    if not sentences:
        return "It names no generator."
    return " ".join([*sentences, "Anyone can add or remove metadata."])


def _describe_frames(row: Row) -> str:
    text = f"It has {row.frame_count} frames or pages."
    if row.skipped_frame_count < row.frame_count:
        text += f" This result is about number {row.frame_index + 1}."
    if row.skipped_frame_count:
        return f"{text} {row.skipped_frame_count} of them went unchecked."
    return f"{text} All of them were checked."


def get_row_notes(record: Mapping[str, Any]) -> list[str]:
    """Return the notes that follow a row in the terminal."""
    notes = [note for note in (record["error"], record["reason"]) if note]
    declaration = describe_declaration(
        record["declared"], record["declared_certainty"], record["edited_with"]
    )
    # An inconclusive verdict already gives the declaration as its reason.
    if declaration and not (record["verdict"] == "inconclusive" and record["reason"]):
        notes.append(declaration)
    if (frame_count := record["frame_count"]) > 1:
        notes.append(f"frame {record['frame_index'] + 1} of {frame_count}")
    if record["skipped_frame_count"]:
        notes.append(f"{record['skipped_frame_count']} not tested")
    return notes


def format_probability(p_value: float) -> str:
    return f"1 in {float(f'{1 / p_value:.2g}'):,.0f}"


def _describe_detection(p_value: float) -> str:
    if p_value < _MIN_DISPLAYED_P_VALUE:
        frequency = f"Fewer than {format_probability(_MIN_DISPLAYED_P_VALUE)}"
    else:
        frequency = f"About {format_probability(p_value)}"
    return f"{frequency} real pictures are estimated to show a mark this strong by chance."


def _describe_non_detection(p_value: float, fpr: float | None) -> str:
    if math.isnan(p_value) or p_value > 0.05 or fpr is None:
        return "No sign of those marks."
    return (
        f"There is a hint: about {format_probability(p_value)} real pictures show as much. "
        f"It takes {format_probability(fpr)} to be called generated."
    )


def _format_sentence(text: str) -> str:
    return escape_unprintable(text[:1].upper() + text[1:]) + "."
