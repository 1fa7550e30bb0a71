"""Builds an image's `Row` from its scores, its evidence and its metadata."""

from dataclasses import replace

import numpy as np

from hfi.detection.calibration import NullDistribution
from hfi.detection.preprocessed import PreprocessedImage
from hfi.detection.scorer import Floats, Scorer
from hfi.detection.verdict import DecisionRule
from hfi.inputs.decoded_image import DecodedImage
from hfi.result import Row

_OVERFLOW_ERROR = "the score is not finite: a network overflowed; use precision fp32"


def build_row(
    scorer: Scorer,
    rule: DecisionRule | None,
    null_distribution: NullDistribution | None,
    preprocessed: PreprocessedImage,
    image: DecodedImage,
    scores: Floats,
    distances: Floats,
) -> Row:
    labels = [autoencoder.label for autoencoder in scorer.autoencoders]
    evidence = [item for state in preprocessed.test_states.values() for item in state.evidence]
    if not (np.isfinite(distances).all() and all(item.is_finite() for item in evidence)):
        return Row.from_error(_OVERFLOW_ERROR)
    per_ae = {
        label: {"score": score, **dict(zip(scorer.views, view_distances, strict=True))}
        for label, score, view_distances in zip(
            labels, scores.tolist(), distances.tolist(), strict=True
        )
    }
    lowest_label = labels[scores.argmin()]
    row = Row(float(scores.min()), lowest_label, per_ae=per_ae, **vars(image.declaration))
    scan = preprocessed.frame_scan
    row = replace(row, frame_count=scan.frame_count, skipped_frame_count=scan.frame_count - 1)
    if rule is None:
        return row
    decision = rule.decide_verdict(preprocessed.test_states, image.declaration, scan.error)
    for autoencoder_index, p_value in enumerate(decision.autoencoder_p_values):
        strongest = preprocessed.test_states[decision.frame_index].get_strongest_evidence(
            autoencoder_index
        )
        symmetry = strongest.compute_symmetry_score() if strongest else 0.0
        per_ae[labels[autoencoder_index]] |= {"symmetry": symmetry, "p_value": p_value}
    tested_indices = [
        index for index, state in preprocessed.test_states.items() if state.is_tested()
    ]
    row = replace(
        row,
        verdict=decision.verdict,
        p_value=decision.p_value,
        reason=decision.reason,
        frame_index=decision.frame_index,
        skipped_frame_count=scan.count_skipped_frames(tested_indices),
    )
    if decision.family is not None:
        return replace(row, family=labels[decision.family])
    if (
        row.verdict == "not_detected"
        and null_distribution
        and null_distribution.compute_p_value(scores)[0] <= rule.fpr
    ):
        reason = f"signs disagree: its {scorer.name} score is low, but it shows no mark"
        return replace(row, verdict="inconclusive", reason=reason)
    return row
