"""Tests an image's hypotheses, and combines their p-values into a verdict.

There is no verdict "real": most images of a generator outside the ensemble are not detected.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np

from hfi.config import DEFAULT_FPR
from hfi.detection.evidence import MAX_TILE_COUNT, Evidence, apply_sidak_correction
from hfi.detection.hypotheses import (
    SEARCH_WEIGHT,
    alignment_search,
    generate_hypotheses,
    list_candidate_frames,
)
from hfi.detection.hypotheses.frame import Frame, Hypothesis, Priority
from hfi.detection.shared_encoders import EncoderGroups
from hfi.detection.tiles import Tiling, is_printed_text
from hfi.inputs.declarations import Declaration
from hfi.inputs.decoded_image import DecodedImage, compute_center_offset
from hfi.kernels.filters import View
from hfi.models.model import Model
from hfi.models.registry import ModelSource
from hfi.result import Verdict, describe_declaration
from hfi.runtime.pipeline import Job
from hfi.runtime.procedures import Procedure, run_concurrently

MAX_CROP = 4608  # pixels; of a larger image, the verdict tests a center crop of this size
_SEARCH_CROP_SIZE = 1024
MAX_RETAINED_PIXELS = 4_000_000  # of a larger image, only the tiles are queued


@dataclass(eq=False)
class ImageTestState:
    """One image's hypotheses and, once they are tested, their evidence."""

    hypotheses: list[Hypothesis]
    skip_reason: str  # why the verdict is inconclusive if no hypothesis can be tested
    search_frame: Frame | None = None
    evidence: list[Evidence] = field(default_factory=list)

    def get_strongest_evidence(self, autoencoder_index: int) -> Evidence | None:
        measured = [
            e for e in self.evidence if e.hypothesis.autoencoder_index == autoencoder_index and e.x
        ]
        return min(measured, key=self._correct_p_value, default=None)

    def compute_p_value(self, autoencoder_index: int) -> float:
        strongest = self.get_strongest_evidence(autoencoder_index)
        return 1.0 if strongest is None else self._correct_p_value(strongest)

    def _correct_p_value(self, evidence: Evidence) -> float:
        hypothesis = evidence.hypothesis
        test_count = self._total_weights[hypothesis.autoencoder_index] / hypothesis.weight
        return apply_sidak_correction(evidence.p_value, test_count)

    @cached_property
    def _total_weights(self) -> dict[int, float]:
        """For each autoencoder, the weight of all its hypotheses, including untested ones."""
        search_weight = 0 if self.search_frame is None else SEARCH_WEIGHT
        total_weights = defaultdict[int, float](lambda: search_weight)
        for hypothesis in self.hypotheses:
            total_weights[hypothesis.autoencoder_index] += hypothesis.weight
        return total_weights

    def is_tested(self) -> bool:
        return any(evidence.x for evidence in self.evidence)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    p_value: float
    family: int | None  # the autoencoder's index in the ensemble
    reason: str | None
    frame_index: int  # of the frame with the strongest evidence
    autoencoder_p_values: list[float]  # of that frame, corrected for the number of frames


class DecisionRule:
    """Creates and tests the hypotheses of an image, and decides its verdict.

    `calibrate_p_value(autoencoder_index, p_value)` applies the user's calibration.
    """

    def __init__(
        self,
        sources: Sequence[ModelSource],
        autoencoders: Sequence[Model],
        distance: Model,
        fpr: float,
        search: bool = False,
        calibrate_p_value: Callable[[int, float], float] = lambda _, p_value: p_value,
    ) -> None:
        self.fpr, self._sources, self._uses_search = fpr, sources, search
        self._calibrate_p_value = calibrate_p_value
        self.tilings = [Tiling(ae.grid) for ae in autoencoders]
        self.tile_jobs = [
            Job(tiling.size, (View(),), (ae,), distance)
            for ae, tiling in zip(autoencoders, self.tilings, strict=True)
        ]
        self._searched_indices = [
            index
            for index, tiling in enumerate(self.tilings)
            if search and tiling == alignment_search.TILING
        ]
        self._encoder_groups = EncoderGroups(self.tile_jobs)
        self.jobs = self.tile_jobs + self._encoder_groups.list_merged_jobs()

    def create_test_state(
        self, image: DecodedImage, max_retained_pixels: float = MAX_RETAINED_PIXELS
    ) -> ImageTestState:
        """Create the hypotheses of `image` and their tiles, without inference. Thread-safe."""
        min_side = min(tiling.size for tiling in self.tilings) * 3 // 2
        if min(image.width, image.height) < min_side:
            return ImageTestState(
                [], f"too small: a verdict needs {min_side} px on the shorter side"
            )
        stored_frame = Frame.from_pixels(image.pixels.cpu().numpy(), image.left, image.top)
        is_uncropped = stored_frame.size == (image.width, image.height)
        hypotheses: list[Hypothesis] = []
        frames = [stored_frame]
        if is_uncropped:
            frames = list_candidate_frames(stored_frame, image.orientation)
        for frame in frames:
            for index, (source, tiling) in enumerate(zip(self._sources, self.tilings, strict=True)):
                sizes = source.generated_sizes if is_uncropped else ()
                hypotheses += generate_hypotheses(
                    frame, index, tiling, sizes, self._uses_search and is_uncropped
                )
        if stored_frame.gray.size > max_retained_pixels:
            for hypothesis in hypotheses:
                hypothesis.tiles = list(islice(hypothesis.tiles, MAX_TILE_COUNT))
                hypothesis.frame = None
        return ImageTestState(
            hypotheses,
            _get_skip_reason(stored_frame),
            _crop_search_frame(stored_frame) if self._uses_search else None,
        )

    def test_hypotheses(
        self, state: ImageTestState, frame_count: int = 1, stop_early: bool = True
    ) -> Procedure[None]:
        """Add evidence to `state`, which is one of a file's `frame_count` states.

        More tiles never raise a p-value, so testing stops once the verdict is `generated`, and
        likelier hypotheses run first. With a high `fpr` it continues to the default, since weaker
        evidence can name the wrong family.
        """
        stop_threshold = min(self.fpr, DEFAULT_FPR) / frame_count if stop_early else -1

        def should_stop() -> bool:
            # Corrections only raise a p-value, so the cheap comparison usually decides.
            return (
                any(evidence.p_value <= stop_threshold for evidence in state.evidence)
                and _combine_p_values(self.compute_p_values(state)) <= stop_threshold
            )

        test_groups = [self._create_tests(state, priority) for priority in Priority]
        for tests in (*test_groups, self._create_alignment_tests(state)):
            if not should_stop():
                yield from self._encoder_groups.wrap_procedure(run_concurrently(tests, should_stop))

    def compute_p_values(self, state: ImageTestState) -> list[float]:
        """Return each autoencoder's calibrated p-value."""
        return [
            self._calibrate_p_value(index, state.compute_p_value(index))
            for index in range(len(self.tilings))
        ]

    def decide_verdict(
        self,
        states: Mapping[int, ImageTestState],
        declaration: Declaration,
        frame_error: str | None,
    ) -> Decision:
        """Decide from `states`, by frame index. `frame_error` is a later frame's decoding error."""
        p_values_by_frame = {
            index: self.compute_p_values(state)
            for index, state in states.items()
            if state.is_tested()
        }
        frame_index = min(p_values_by_frame, key=lambda i: min(p_values_by_frame[i]), default=0)
        state, tested_count = states[frame_index], len(p_values_by_frame)
        p_values = p_values_by_frame.get(frame_index) or [1.0] * len(self.tilings)
        p_value = _combine_p_values(p_values) if tested_count else math.nan
        if tested_count > 1:
            p_value, *p_values = (
                apply_sidak_correction(p, tested_count) for p in (p_value, *p_values)
            )
        if p_value <= self.fpr:
            family = p_values.index(min(p_values))
            evidence = state.get_strongest_evidence(family)
            transforms = evidence.hypothesis.transform_descriptions if evidence else ()
            reason = f"found after {' and '.join(transforms)}" if transforms else None
            return Decision("generated", p_value, family, reason, frame_index, p_values)
        reason = describe_declaration(**vars(declaration)) or frame_error
        reason = reason or (None if tested_count else state.skip_reason)
        if reason:
            return Decision("inconclusive", p_value, None, reason, frame_index, p_values)
        tested_indices = {
            e.hypothesis.autoencoder_index for s in states.values() for e in s.evidence if e.x
        }
        if labels := [s.label for i, s in enumerate(self._sources) if i not in tested_indices]:
            reason = f"not tested with {', '.join(labels)}: too small or too little detail"
        return Decision("not_detected", p_value, None, reason, frame_index, p_values)

    def _create_tests(self, state: ImageTestState, priority: Priority) -> Iterator[Procedure[None]]:
        return (self._create_test(state, h) for h in state.hypotheses if h.priority == priority)

    def _create_alignment_tests(self, state: ImageTestState) -> Iterator[Procedure[None]]:
        def search_and_test_alignment(frame: Frame, autoencoder_index: int) -> Procedure[None]:
            job = self.tile_jobs[autoencoder_index]
            hypothesis = yield from alignment_search.search_alignment(frame, autoencoder_index, job)
            if hypothesis:
                yield from self._create_test(state, hypothesis)

        return (
            search_and_test_alignment(state.search_frame, index)
            for index in self._searched_indices
            if state.search_frame
        )

    def _create_test(self, state: ImageTestState, hypothesis: Hypothesis) -> Procedure[None]:
        autoencoder_index = hypothesis.autoencoder_index
        evidence = Evidence(hypothesis, self._sources[autoencoder_index].log_ratio_std)
        state.evidence.append(evidence)
        return evidence.measure_tiles(
            self.tile_jobs[autoencoder_index], self.tilings[autoencoder_index]
        )


def _combine_p_values(autoencoder_p_values: Sequence[float]) -> float:
    return apply_sidak_correction(min(autoencoder_p_values), len(autoencoder_p_values))


def _get_skip_reason(frame: Frame) -> str:
    texture = frame.texture.classify_tiles(np.array([[0, 0, *frame.size]]))
    if texture.is_flat[0] or is_printed_text(frame.gray[::3, ::3]):
        return "too little detail: it is mostly flat colour, like a graphic or a page of text"
    return "too little detail: it is smooth, blurred, enlarged or a repeating pattern"


def _crop_search_frame(frame: Frame) -> Frame:
    left, top = (compute_center_offset(length, _SEARCH_CROP_SIZE) for length in frame.size)
    pixels = frame.pixels[top : top + _SEARCH_CROP_SIZE, left : left + _SEARCH_CROP_SIZE].copy()
    return Frame.from_pixels(pixels, int(frame.xs[top, left]), int(frame.ys[top, left]))
