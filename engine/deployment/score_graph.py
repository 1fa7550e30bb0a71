"""The whole score as one ONNX graph, traced from the engine's own pipeline."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hfi.backends.ort import OrtSession
from hfi.backends.pytorch import ReferenceBackend
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import ArtifactError, require_one_of
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.common.precision import FP32, PRECISIONS
from hfi.config import Config
from hfi.deployment.triton_server import GraphSignature
from hfi.detection.detector import Detector
from hfi.detection.scorer import Scorer
from hfi.export.graphs import convert_to_onnx, get_or_export_graph
from hfi.export.ops import ExportOps
from hfi.models.probes import create_probe_images
from hfi.models.stage import serialize_stage
from hfi.models.torch_defaults import use_torch_defaults
from hfi.runtime.pipeline import Pipeline
from hfi.runtime.self_check import describe_largest_excess, get_expected_distances

_MAX_WEIGHT_BYTES = 2_100_000_000  # protobuf's limit is 2 GiB
# The first with opset 21. Pinned, since it decides which runtimes can load the graph.
_IR_VERSION = 10
_CROP_RULE = (
    "8-bit RGB as stored (no EXIF turn), transparency over white. If the shorter side is under "
    "`size`, enlarge it to `size` (bicubic). Take `input_side` px from left = (width - size) // 2 "
    "// 8 * 8 and top likewise, reflected past the edge. Never shrink."
)


class _ScoreModule(nn.Module):
    def __init__(self, pipeline: Pipeline, scorer: Scorer) -> None:
        super().__init__()
        self.pipeline, self.scorer = pipeline, scorer

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        pipeline = self.pipeline
        distances = pipeline.group_by_image(
            pipeline.compute_distances(pipeline.compute_views(inputs[0]))
        )
        scores = self.scorer.combine_distances(distances)
        # A runtime's minimum may ignore a NaN, which marks an overflow.
        overflowed = distances.sum((1, 2)).isnan()
        return scores.amin(1).masked_fill(overflowed, torch.nan), distances


@torch.no_grad()
def write_score_graph(config: Config, path: Path) -> GraphSignature:
    """Write the graph to `path`, once ONNX Runtime has reproduced the probe image's distances."""
    require_one_of("precision", config.precision, ["auto", *PRECISIONS])
    precision, store = PRECISIONS.get(config.precision, FP32), ArtifactStore(config.artifacts, True)
    detector = Detector(config, store)
    scorer, cpu = detector.scorer, torch.device("cpu")
    if len(scorer.jobs) > 1:
        raise ValueError(
            "one graph has one size, but the autoencoders have sizes "
            f"{[job.size for job in scorer.jobs]}: pass --size"
        )
    (job,) = scorer.jobs
    stages = {stage.name: stage for stage in job.list_stages()}.values()
    element_count = sum(t.numel() for stage in stages for t in serialize_stage(stage)[1].values())
    if (weight_bytes := element_count * precision.bits / 8) > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"the weights take {weight_bytes / 1e9:.2f} GB, but the limit for one ONNX file is "
            f"{_MAX_WEIGHT_BYTES / 1e9:g} GB: pass fewer autoencoders, or --precision fp16"
        )
    if precision != FP32:
        for stage in stages:
            get_or_export_graph(store, stage, job.size, precision)  # raises if the stage overflows

    log.info("tracing the whole score")
    with use_torch_defaults():
        backend = ReferenceBackend(store, cpu, precision)
        backend.ops = ExportOps(cpu, precision.dtype)
        module = _ScoreModule(Pipeline(backend, job), scorer)
        pixels, output_names = create_probe_images(job.side, 2), ["score", "distances"]
        model = convert_to_onnx(
            module, (pixels,), ["pixels"], [{0: "batch"}], output_names, precision.opset
        )
    model.ir_version = _IR_VERSION
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    metadata = {
        "hfi_engine": version("hfi-engine"),
        "autoencoders": json.dumps(detector.labels),
        "weights": json.dumps([ae.weights_hash for ae in job.autoencoders]),
        "views": json.dumps(list(scorer.views)),
        "method": scorer.name,
        "distance": scorer.distance.label,
        "lowpass": str(scorer.lowpass),
        "precision": precision.name,
        "size": str(job.size),
        "input_side": str(job.side),
        "crop": _CROP_RULE,
    }
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    serialized = model.SerializeToString()
    del model, module

    log.info("checking the graph on the probe image")
    expected = get_expected_distances(store, job)
    _, distances = OrtSession(serialized, cpu, None)(create_probe_images(job.side))
    errors = np.abs(distances.numpy() - expected)
    tolerances = precision.compute_tolerances(expected)
    if not (errors <= tolerances).all():
        raise ArtifactError(
            f"graph check failed: {describe_largest_excess(errors, tolerances)} "
            f"(precision={precision.name}, size={job.size})"
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialized)
    return GraphSignature(job.side, len(job.autoencoders), len(job.views))
