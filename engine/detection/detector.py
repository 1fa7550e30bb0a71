"""The steps from an input item to its row: preprocessing, scoring, testing and the decision."""

import os
from functools import cached_property
from typing import Any

import torch

from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import ImageError, ModelError
from hfi.common.log import log
from hfi.config import DEFAULT_FPR, Config
from hfi.detection.calibration import Calibration, calibrate_p_value
from hfi.detection.evidence_scores import compute_evidence_scores
from hfi.detection.preprocessed import PreprocessedImage
from hfi.detection.rows import build_row
from hfi.detection.scorer import Scorer
from hfi.detection.verdict import MAX_CROP, MAX_RETAINED_PIXELS, DecisionRule
from hfi.inputs.decoded_image import DecodedImage
from hfi.inputs.reader import FrameScan, open_frame_reader
from hfi.models import storage
from hfi.models.model import Model
from hfi.models.perceptual import VERDICT_DISTANCE
from hfi.result import Row
from hfi.runtime.procedures import Procedure, run_concurrently

# Up to 15 later frames of one file wait in the queue, so each retains less than a first frame.
_MAX_RETAINED_LATER_FRAME_PIXELS = MAX_RETAINED_PIXELS // 8


class Detector:
    def __init__(self, config: Config, store: ArtifactStore) -> None:
        self.config, self._store = config, store
        self.calibration = None
        if config.calibration is not None:
            self.calibration = Calibration.load(config.calibration)
        try:
            distance = storage.load_distance(store, config.distance)  # every job needs it
        except ModelError as error:
            if config.artifacts is not None and store.is_empty():
                raise ModelError(
                    f"artifacts directory {store.path} contains no export, and {error}"
                ) from error
            raise
        self.autoencoders = [storage.load_autoencoder(store, source) for source in config.sources]
        self.labels = [ae.label for ae in self.autoencoders]
        self.scorer = Scorer(config, self.autoencoders, distance)
        self.per_ae_keys = ["score", *self.scorer.views]
        self.fpr = config.fpr or (self.calibration.fpr if self.calibration else DEFAULT_FPR)
        self._null_distribution = (
            self.calibration.get_null_distribution(self.scorer) if self.calibration else None
        )
        self.rule = self.create_decision_rule() if config.verdict else None
        self.jobs = list(self.scorer.jobs)
        if self.rule is not None:
            self.per_ae_keys += ["symmetry", "p_value"]
            self.jobs += self.rule.jobs
        # With its default options, the symmetry method's score reuses the verdict's tiles.
        has_default_options = config.size is None and config.distance == Config.distance
        self.scores_by_evidence = (
            config.verdict and config.method == "symmetry" and has_default_options
        )

    @cached_property
    def heatmap_distance(self) -> Model:
        """The verdict's distance has no map: it is a function of a whole tile's mean errors."""
        return storage.load_distance(self._store, "lpips2")

    def create_decision_rule(self) -> DecisionRule:
        calibration, config = self.calibration, self.config
        real_p_values = [
            calibration.get_p_values(ae) if calibration else None for ae in self.autoencoders
        ]
        missing_labels = [
            label
            for label, p_values in zip(self.labels, real_p_values, strict=True)
            if p_values is None
        ]
        if config.calibration is not None and missing_labels:
            name = os.fspath(config.calibration)
            log.warning(
                "calibration %s does not cover %s; using uncalibrated p-values instead",
                name,
                ", ".join(missing_labels),
            )
        return DecisionRule(
            config.sources,
            self.autoencoders,
            storage.load_distance(self._store, VERDICT_DISTANCE),
            self.fpr,
            config.search,
            lambda index, p_value: calibrate_p_value(p_value, real_p_values[index]),
        )

    def preprocess_image(
        self, item: Any, rule: DecisionRule | None, first_frame_only: bool = False
    ) -> PreprocessedImage:
        """Decode `item`, read its metadata and select its tiles. Thread-safe."""
        if isinstance(item, PreprocessedImage):
            return item
        crop_size, test_states = max(self.scorer.sizes), {}
        max_crop = MAX_CROP if rule else crop_size
        try:
            with open_frame_reader(item, max_crop, self.config.max_pixels) as reader:
                with reader.decode_frame(0) as image:
                    if rule:
                        test_states[0] = rule.create_test_state(image)
                    image = image.copy_center(crop_size)
                if image.pixels.is_cuda:  # the caller may now overwrite `item`, on any stream
                    torch.cuda.current_stream(image.pixels.device).synchronize()
                if rule is None or first_frame_only:
                    return PreprocessedImage(
                        None, image, test_states, FrameScan(reader.frame_count), self
                    )

                def add_test_state(frame_index: int, frame: DecodedImage) -> None:
                    test_states[frame_index] = rule.create_test_state(
                        frame, _MAX_RETAINED_LATER_FRAME_PIXELS
                    )

                return PreprocessedImage(
                    None, image, test_states, reader.scan_later_frames(add_test_state), self
                )
        except ImageError as error:
            return PreprocessedImage(error.cause)

    def score_image(self, item: Any) -> Procedure[Row]:
        """Score one input item, or the result of `preprocess_image`."""
        preprocessed = self.preprocess_image(item, self.rule)
        del item  # an encoded file can be far larger than the retained pixels
        if (image := preprocessed.image) is None:
            return Row.from_error(str(preprocessed.error))
        preprocessed.claim_for_scoring(self)
        rule, state = self.rule, preprocessed.test_state
        states = preprocessed.test_states.values()
        tests = [rule.test_hypotheses(each, len(states)) for each in states] if rule else []
        if self.scores_by_evidence and state is not None:
            yield from run_concurrently(tests)
            if state.is_tested():
                scores = compute_evidence_scores(state, len(self.autoencoders))
            else:
                scores = yield from self.scorer.score_image(image)
        else:
            scores, *_ = yield from run_concurrently([self.scorer.score_image(image), *tests])
        return build_row(
            self.scorer,
            rule,
            self._null_distribution,
            preprocessed,
            image,
            scores.values,
            scores.distances,
        )
