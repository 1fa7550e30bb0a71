"""The symmetry method's scores, from the tiles that the verdict has already measured."""

import numpy as np

from hfi.detection.scorer import Scores
from hfi.detection.verdict import ImageTestState


def compute_evidence_scores(state: ImageTestState, autoencoder_count: int) -> Scores:
    """Score an image that has at least one tested tile."""
    values, distances = [], []
    # An autoencoder with no tile gets equal distances in all views, so its score is 0.
    # An unmeasured turned view gets the moved view's distances.
    first_measured = next(evidence for evidence in state.evidence if evidence.x)
    for index in range(autoencoder_count):
        strongest = state.get_strongest_evidence(index)
        values.append(strongest.compute_symmetry_score() if strongest else 0)
        views = (
            (strongest.x, strongest.turned or strongest.moved, strongest.moved)
            if strongest
            else [first_measured.x] * 3
        )
        distances.append([sum(view) / len(view) for view in views])
    return Scores(np.array(values, np.float32), np.array(distances, np.float32))
