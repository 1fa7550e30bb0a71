"""Converts an autoencoder checkpoint to an encoder and a decoder stage, and verifies them."""

from dataclasses import dataclass
from typing import Any

import torch

from hfi.common.errors import ModelError
from hfi.kernels.cpu.ops import CpuOps
from hfi.kernels.filters import View
from hfi.kernels.ops import Ops
from hfi.models.convert import convert_autoencoder, is_convertible
from hfi.models.fp16_scaling import scale_for_fp16
from hfi.models.loading import load_diffusers_model
from hfi.models.probes import create_extreme_images
from hfi.models.registry import ModelSource
from hfi.models.stage import Stage, compute_digest
from hfi.models.traced import Traced, decode_latent, encode_image

_PROBE_SIZE = 128
_MAX_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class PreparedAutoencoder:
    weights_hash: str  # of the checkpoint's tensors, the same on every machine
    encoder: Stage
    decoder: Stage


def prepare_autoencoder(source: ModelSource) -> PreparedAutoencoder:
    try:
        return _prepare_model(load_diffusers_model(source))
    except Exception as error:  # diffusers, the Hub and safetensors share no base class
        hint = ""
        if source.is_gated:
            hint = " (it is gated: accept its license on the Hub, then `hf auth login`)"
        raise ModelError(f"cannot load autoencoder {source.label}{hint}: {error}") from error


@torch.no_grad()
def _prepare_model(model: Any) -> PreparedAutoencoder:
    ops = CpuOps()
    images = ops.compute_views(create_extreme_images(_PROBE_SIZE), (View(),))
    latent = encode_image(model, images[:1])
    expected = decode_latent(model, latent)
    latent_layout = latent.shape[1], _PROBE_SIZE // latent.shape[-1]
    if expected.shape != images[:1].shape or latent_layout[1] < 2:
        raise ModelError(
            "expected a downsampled latent and a reconstruction of shape "
            f"{tuple(images[:1].shape)}; got shapes {tuple(latent.shape)} and "
            f"{tuple(expected.shape)}"
        )
    encoder: Stage
    decoder: Stage
    if is_convertible(model):
        encoder, decoder = convert_autoencoder(model, *latent_layout)
        encoder, latents = scale_for_fp16(encoder, ops, images)
        decoder, _ = scale_for_fp16(decoder, ops, latents)
    else:
        encoder, decoder = Traced.split_autoencoder(model, *latent_layout)
    reference_ops = Ops()
    packed_encoder = encoder.pack_weights(reference_ops)
    packed_decoder = decoder.pack_weights(reference_ops)
    (reconstruction,) = packed_decoder(reference_ops, *packed_encoder(reference_ops, images[:1]))
    error_norm = (reconstruction - expected).norm()
    if not error_norm <= _MAX_RELATIVE_ERROR * expected.norm():
        raise ModelError(
            f"the reconstruction has relative error {error_norm / expected.norm():.1e} against "
            f"diffusers; expected at most {_MAX_RELATIVE_ERROR:g} "
            "(the decoder may be stochastic, or its output not finite)"
        )
    return PreparedAutoencoder(compute_digest("", model.state_dict()), encoder, decoder)
