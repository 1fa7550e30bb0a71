"""Measures which Winograd tile sizes an autoencoder's encoder and decoder tolerate in FP16.

Each stage in turn runs on `Fp16Emulation`, and the others in FP32. The emulation is plain torch, so
a CPU and any GPU measure the same quantity.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hfi.common.artifact_store import ArtifactStore
from hfi.common.log import log
from hfi.common.precision import FP16
from hfi.kernels import winograd
from hfi.kernels.emulation import Fp16Emulation
from hfi.kernels.filters import Lowpass, View
from hfi.kernels.ops import Ops
from hfi.models.conv_shapes import list_conv_shapes
from hfi.models.model import Model
from hfi.models.probes import create_probe_images
from hfi.models.stage import Stage, compute_digest

# HFI's error is the sum of four (two views, two stages), so its RMS is twice this limit, and the
# tolerance is three times that RMS.
MAX_RMS_ERROR = FP16.tolerance / 6
_VERSION = 1  # of the stored errors: raise it when the emulation or the probes change
_MAX_PROBE_SIZE = 512  # a larger image averages more pixels, so its errors are no larger
_PROBE_COUNT = 8
_VIEWS = (View(), View((Lowpass.parse_spec("gaussian"),)))


def get_max_tile_sizes(
    store: ArtifactStore, autoencoder: Model, distance: Model, size: int, fp32_ops: Ops
) -> list[int]:
    """The largest tile size that the encoder and the decoder may use. 0 excludes Winograd."""
    probe_size = min(size, _MAX_PROBE_SIZE)

    def write_errors(path: Path) -> None:
        log.info("%s: measuring Winograd's error at %d px", autoencoder.label, probe_size)
        pixels = create_probe_images(probe_size, _PROBE_COUNT)
        path.write_text(json.dumps(measure_rms_errors(autoencoder, distance, pixels, fp32_ops)))

    weights = " ".join(stage.name for stage in (*autoencoder.stages, *distance.stages))
    name = f"probes/winograd-{compute_digest(weights, {})[:16]}-{probe_size}.json"
    path = store.get_or_create_file(name, {"version": _VERSION}, write_errors)
    return [
        max((int(tile) for tile, error in errors.items() if error <= MAX_RMS_ERROR), default=0)
        for errors in json.loads(path.read_text())
    ]


@torch.inference_mode()
def measure_rms_errors(
    autoencoder: Model, distance: Model, pixels: Tensor, fp32_ops: Ops
) -> list[dict[int, float]]:
    """For the encoder and the decoder: tile size -> the RMS error of the distances of `pixels`.

    Tile sizes are tried in descending order until one is within the limit. Overflow gives NaN.
    """
    (encoder, decoder), size, device = autoencoder.stages, pixels.shape[1], fp32_ops.device
    shapes = [shape for stage in autoencoder.stages for shape in list_conv_shapes(stage, size)]
    if not any(map(winograd.supports_fp16, shapes)):
        return [{}, {}]
    features, head = (stage.pack_weights(fp32_ops) for stage in distance.stages)
    images = fp32_ops.compute_views(pixels.to(device), _VIEWS).split(_MAX_PROBE_SIZE**2 // size**2)

    def run_stage(stage: Stage, ops: Ops, batches: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        packed = stage.pack_weights(ops)
        with torch.autocast(device.type, enabled=False):
            return tuple(packed(ops, batch)[0] for batch in batches)

    def compute_distances(reconstructions: tuple[Tensor, ...]) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            distances = [
                head(fp32_ops, *features(fp32_ops, x), *features(fp32_ops, y))[0]
                for x, y in zip(images, reconstructions, strict=True)
            ]
        is_finite = all(y.isfinite().all() for y in reconstructions)  # VGG's clamp would hide it
        return torch.cat(distances) * (1 if is_finite else torch.nan)

    latents = run_stage(encoder, fp32_ops, images)
    expected = compute_distances(run_stage(decoder, fp32_ops, latents))

    def measure_stage(reconstruct: Callable[[Ops], tuple[Tensor, ...]]) -> dict[int, float]:
        errors = {}
        for tile_size in sorted(winograd.FP16_TILE_SIZES, reverse=True):
            actual = compute_distances(reconstruct(Fp16Emulation(tile_size, device)))
            errors[tile_size] = float((actual - expected).square().mean().sqrt())
            if errors[tile_size] <= MAX_RMS_ERROR:
                break
        return errors

    return [
        measure_stage(lambda ops: run_stage(decoder, fp32_ops, run_stage(encoder, ops, images))),
        measure_stage(lambda ops: run_stage(decoder, ops, latents)),
    ]
