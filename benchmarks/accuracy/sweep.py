"""Scores files under several variants, which share each reconstruction."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hfi import Engine, ImageError, Row
from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.variants import Variant
from hfi.common.artifact_store import ArtifactStore
from hfi.config import Config
from hfi.detection.detector import Detector
from hfi.detection.preprocessed import PreprocessedImage
from hfi.runtime.call import Call, Submission
from hfi.runtime.pipeline import Job
from hfi.runtime.procedures import Procedure, Request


class Sweep:
    """Each variant's rows equal those of an `Engine` with its options.

    One request for each crop size computes all views and distances, and stores them in the cache.
    Each variant's detector then reads its own from there.

    Attributes:
        engine: The first variant's. All variants use its devices, weights and cache.
    """

    def __init__(self, config: Config, variants: Sequence[Variant], cache: Path) -> None:
        first_config, *other_configs = (
            replace(config, cache=cache, **variant.get_engine_options()) for variant in variants
        )
        store = ArtifactStore(config.artifacts)
        other_detectors = [Detector(other_config, store) for other_config in other_configs]
        self.engine = Engine(**asdict(first_config))
        detectors = [self.engine._detector, *other_detectors]
        self._detectors = dict(zip(variants, detectors, strict=True))
        self._largest_crop_detector = max(detectors, key=lambda d: max(d.scorer.sizes))
        self._shared_jobs = _merge_jobs(
            [job for d in detectors if not d.scores_by_evidence for job in d.scorer.jobs]
        )

    def score_files(
        self, files: Sequence[str], condition: Condition
    ) -> Iterator[dict[Variant, Row]]:
        submissions = (Submission(self._score_file(file, condition), False) for file in files)
        return Call(self.engine._scheduler, submissions).iterate_results()

    def _score_file(self, file: str, condition: Condition) -> Procedure[dict[Variant, Row]]:
        try:
            item = condition.transform_image(file)
        except ImageError as error:
            return dict.fromkeys(self._detectors, Row.from_error(error.cause))
        shared = self._largest_crop_detector.preprocess_image(item, rule=None)
        if (image := shared.image) is None:
            return dict.fromkeys(self._detectors, Row.from_error(str(shared.error)))
        if jobs := self._shared_jobs:
            yield [Request(job, [image.crop_center(job.size, job.side)]) for job in jobs]
        rows = {}
        for variant, detector in self._detectors.items():
            decoded = PreprocessedImage(
                image=image, frame_scan=shared.frame_scan, detector=detector
            )
            # A verdict needs the whole image, and not only its center.
            rows[variant] = yield from detector.score_image(item if detector.rule else decoded)
        return rows


def _merge_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return one job for each size and ensemble, with all of its views and distances."""
    groups: dict[tuple[object, ...], list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.size, *(ae.label for ae in job.autoencoders)), []).append(job)
    merged_jobs = []
    for group in groups.values():
        views = tuple(dict.fromkeys(view for job in group for view in job.views))
        distances = {job.distance.label: job.distance for job in group}
        del distances[group[0].distance.label]
        merged_jobs.append(group[0]._replace(views=views, extra_distances=(*distances.values(),)))
    return merged_jobs
