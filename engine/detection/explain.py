"""The evidence for a row: tiles, the reconstruction and heatmaps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hfi.common.errors import ImageError, ImageTooLargeError
from hfi.detection.detector import Detector
from hfi.detection.heatmap import Map, compute_heatmaps
from hfi.detection.hypotheses.frame import Frame, Hypothesis
from hfi.detection.tiles import Box, Pixels
from hfi.detection.verdict import MAX_CROP, DecisionRule, ImageTestState
from hfi.inputs.decoded_image import DecodedImage, compute_center_offset
from hfi.inputs.items import resolve_item
from hfi.inputs.reader import read_image
from hfi.result import Row
from hfi.runtime.pipeline import Pipeline
from hfi.runtime.procedures import Request, send_request
from hfi.runtime.scheduler import Scheduler

MAX_HEATMAP_PIXELS = 25_000_000  # each pixel passes through each autoencoder three times


@dataclass(frozen=True, eq=False)
class Finding:
    """One autoencoder's strongest hypothesis, with the log ratios of its tiles."""

    undone: tuple[str, ...]  # descriptions of the transforms applied before tiling
    tried: int  # the number of hypotheses tested for this autoencoder
    boxes: list[Box]  # left, top, right and bottom of each tile in the image
    moved: NDArray[np.float64]  # each tile's ln d(x) / d(x moved off the grid)
    turned: NDArray[np.float64]  # the same against x rotated 180 degrees; empty if not measured


@dataclass(frozen=True, eq=False)
class Explanation:
    """The result of `Engine.explain`.

    Arrays are in the stored orientation. Maps have one cell for each 8x8 px of the image. `box`,
    `crop` and `reconstruction` describe the first frame, the other fields frame `row.frame_index`.
    """

    row: Row
    findings: dict[str, Finding]  # by autoencoder; absent if it had no testable tile
    image: Pixels  # (H, W, 3)
    orientation: int  # the EXIF orientation of `image`
    box: tuple[float, float, float, float]  # left, top, right and bottom of the scored crop
    crop: Pixels  # (size, size, 3): the input of `row.ae`
    # With `maps` only:
    reconstruction: Pixels | None  # of `crop`, by `row.ae`
    error: dict[str, Map]  # by autoencoder: LPIPS_2 between the image and its reconstruction
    heat: dict[str, Map]  # by autoencoder: the local symmetry score. Low indicates generated


def explain_image(detector: Detector, scheduler: Scheduler, image: Any, maps: bool) -> Explanation:
    image, max_pixels = resolve_item(image), detector.config.max_pixels

    def read_whole_frame(frame_index: int) -> DecodedImage:
        pixel_limit = min(max_pixels, MAX_HEATMAP_PIXELS) if maps else max_pixels
        frame = read_image(image, max_pixels, pixel_limit, frame_index)
        if maps and frame.width * frame.height > MAX_HEATMAP_PIXELS:
            raise ImageTooLargeError(
                f"too large to explain: {frame.width}x{frame.height} exceeds the heatmap limit of "
                f"{MAX_HEATMAP_PIXELS // 10**6} megapixels"
            )
        return frame

    first_frame = read_whole_frame(0)
    preprocessed = detector.preprocess_image(image, detector.rule)
    row = scheduler.run_procedure(detector.score_image(preprocessed))
    if row.error:
        raise ImageError(row.error)
    state = preprocessed.test_states.get(row.frame_index)
    deciding_frame = read_whole_frame(row.frame_index) if row.frame_index else first_frame

    scorer, autoencoder_index = detector.scorer, detector.labels.index(str(row.ae))
    size = scorer.sizes[autoencoder_index]
    scale = max(size / min(first_frame.width, first_frame.height), 1)
    left, top = (
        compute_center_offset(round(length * scale), size) / scale
        for length in (first_frame.width, first_frame.height)
    )
    box = left, top, left + size / scale, top + size / scale
    pixels = deciding_frame.pixels.cpu().numpy()
    crop = np.array(first_frame.crop_center(size, size).cpu().numpy())

    reconstruction, errors, heat = None, {}, {}
    if maps:
        job = scorer.create_job(size, [autoencoder_index])
        request = Request(
            job, [first_frame.crop_center(size, job.side)], Pipeline.reconstruct_first_view
        )
        (reconstruction,) = scheduler.run_procedure(send_request(request))
        rule, stored_frame = (
            detector.rule or detector.create_decision_rule(),
            Frame.from_pixels(pixels),
        )
        for index, label in enumerate(detector.labels):
            frame, generated_size = stored_frame, stored_frame.size
            if state and label == row.family and (evidence := state.get_strongest_evidence(index)):
                # The artifacts align only after the transforms of the hypothesis that found them.
                frame = (
                    _get_hypothesis_frame(rule, state, evidence.hypothesis, deciding_frame)
                    or stored_frame
                )
                generated_size = evidence.hypothesis.size
            if min(generated_size) >= rule.tilings[index].size:
                errors[label], heat[label] = compute_heatmaps(
                    scheduler,
                    rule.tile_jobs[index],
                    detector.heatmap_distance,
                    frame,
                    generated_size,
                    stored_frame.size,
                )
    findings = _collect_findings(state, detector.labels) if state else {}
    return Explanation(
        row, findings, pixels, deciding_frame.orientation, box, crop, reconstruction, errors, heat
    )


def _get_hypothesis_frame(
    rule: DecisionRule, state: ImageTestState, hypothesis: Hypothesis, image: DecodedImage
) -> Frame | None:
    """Return the frame of `hypothesis`, recreated from `image` if `state` retained only tiles."""
    if hypothesis.frame is not None or hypothesis not in state.hypotheses:
        return hypothesis.frame
    full_state = rule.create_test_state(image.copy_center(MAX_CROP), max_retained_pixels=math.inf)
    return full_state.hypotheses[state.hypotheses.index(hypothesis)].frame


def _collect_findings(state: ImageTestState, labels: list[str]) -> dict[str, Finding]:
    findings = {}
    for index, label in enumerate(labels):
        if strongest := state.get_strongest_evidence(index):
            tried = sum(
                evidence.hypothesis.autoencoder_index == index and bool(evidence.x)
                for evidence in state.evidence
            )
            ratios = strongest.compute_log_ratios()
            turned = ratios[1:].ravel()
            findings[label] = Finding(
                strongest.hypothesis.transform_descriptions,
                tried,
                strongest.boxes,
                ratios[0],
                turned,
            )
    return findings
