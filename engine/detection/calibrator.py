"""Creates a calibration from the user's real images."""

import hashlib
from collections.abc import Callable, Sized
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from hfi.common.errors import HfiError
from hfi.config import require_calibration_size, validate_fpr
from hfi.detection import calibration
from hfi.detection.calibration import Calibration
from hfi.detection.detector import Detector
from hfi.detection.scorer import Floats
from hfi.detection.submissions import iterate_submissions
from hfi.detection.verdict import DecisionRule
from hfi.inputs.items import get_batch_items
from hfi.runtime.call import Call
from hfi.runtime.procedures import Procedure
from hfi.runtime.scheduler import Scheduler


class _Sample(NamedTuple):
    """One real image's measurements. `digest` is None if it is invalid or cannot be tested."""

    error: str | None = None
    digest: bytes | None = None
    p_values: tuple[float, ...] = ()
    scores: Floats | None = None


def _measure_image(detector: Detector, rule: DecisionRule, item: Any) -> Procedure[_Sample]:
    preprocessed = detector.preprocess_image(item, rule, first_frame_only=True)
    image, state = preprocessed.image, preprocessed.test_state
    if image is None or state is None:
        return _Sample(preprocessed.error)
    # The calibration needs the exact low p-values of real images, so no test stops early.
    yield from rule.test_hypotheses(state, stop_early=False)
    if not state.is_tested():
        return _Sample()
    is_finite, scores = all(evidence.is_finite() for evidence in state.evidence), None
    if detector.scorer.name != "symmetry":
        scores = (yield from detector.scorer.score_image(image)).values
        is_finite = is_finite and bool(np.isfinite(scores).all())
    if not is_finite:
        raise HfiError(
            "a calibration score is not finite: a network overflowed; use precision fp32"
        )
    digest = hashlib.sha256(image.pixels.cpu().numpy().tobytes()).digest()
    p_values = tuple(state.compute_p_value(index) for index in range(len(rule.tilings)))
    return _Sample(None, digest, p_values, scores)


def create_calibration(
    detector: Detector,
    scheduler: Scheduler,
    real_images: Any,
    fpr: float,
    on_image: Callable[[str | None], None],
) -> Calibration:
    validate_fpr(fpr)
    if isinstance(items := get_batch_items(real_images), Sized):
        require_calibration_size(len(items), fpr, "were found")
    rule, scorer = detector.rule or detector.create_decision_rule(), detector.scorer
    submissions = iterate_submissions(items, lambda item: _measure_image(detector, rule, item))
    samples: dict[bytes, _Sample] = {}
    with closing(Call(scheduler, submissions).iterate_results()) as results:
        for sample in results:
            if sample.digest is not None:  # a duplicate is not an independent sample
                samples.setdefault(sample.digest, sample)
            on_image(sample.error)
    p_values = [sample.p_values for sample in samples.values()]
    scores = [sample.scores for sample in samples.values() if sample.scores is not None]
    require_calibration_size(len(p_values), fpr, "are distinct, large and detailed enough")
    sizes = [tiling.size for tiling in rule.tilings]
    tables = [
        calibration.create_verdict_table(detector.autoencoders, sizes, fpr, np.array(p_values))
    ]
    if scores:
        tables.append(calibration.create_method_table(scorer, fpr, np.array(scores)))
    return Calibration(tables)
