import pytest
import torch

from hfi.benchmarks.latency.diffusers_baselines import create_lpips_metric
from hfi.kernels.cpu.ops import CpuOps
from hfi.kernels.ops import Ops
from hfi.models.convert import convert_autoencoder, is_convertible
from hfi.models.fp16_scaling import scale_for_fp16
from hfi.models.registry import REGISTRY
from hfi.models.seeded import create_seeded_autoencoder, create_seeded_vgg
from tests.support.images import convert_to_unit_tensor, create_image
from tests.support.models import TINY_ARCHITECTURE, compute_relative_error

IMAGE = 2 * convert_to_unit_tensor(create_image(72)) - 1


@pytest.mark.parametrize(
    "name",
    ["sd2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("kandinsky", "flux", "flux2"))],
)
def test_converted_full_size_architecture_matches_diffusers(name):
    model = create_seeded_autoencoder(REGISTRY[name].architecture)
    if name == "kandinsky":
        latent = model.encode(IMAGE).latents
        expected = model.decode(latent, force_not_quantize=True).sample
    else:
        latent = model.encode(IMAGE).latent_dist.mode()
        expected = model.decode(latent).sample
    assert is_convertible(model)
    stages, reference_ops, cpu_ops = convert_autoencoder(model, latent.shape[1], 8), Ops(), CpuOps()
    encoder, decoder = (stage.pack_weights(reference_ops) for stage in stages)
    assert compute_relative_error(encoder(reference_ops, IMAGE)[0], latent) < 1e-5
    assert compute_relative_error(decoder(reference_ops, latent)[0], expected) < 1e-5
    encoder, decoder = (stage.pack_weights(cpu_ops) for stage in stages)
    (reconstruction,) = decoder(cpu_ops, *encoder(cpu_ops, IMAGE))
    metric = create_lpips_metric(create_seeded_vgg())
    actual_distance, expected_distance = (
        metric(IMAGE, y.clamp(-1, 1), retPerLayer=True)[1][1] for y in (reconstruction, expected)
    )
    assert float(actual_distance) == pytest.approx(float(expected_distance), abs=1e-5)


def test_scale_for_fp16_is_exact_and_prevents_overflow():
    model = create_seeded_autoencoder(TINY_ARCHITECTURE)
    model.encoder.down_blocks[0].downsamplers[0].conv.weight.mul_(1e6)
    model.encoder.conv_in.weight.mul_(1e3)
    encoder, _ = convert_autoencoder(model, 4, 8)
    reference_ops, fp16_ops = Ops(), Ops(dtype=torch.float16)
    scaled, expected = scale_for_fp16(encoder, reference_ops, IMAGE)
    assert not encoder.pack_weights(fp16_ops)(fp16_ops, IMAGE.half())[0].isfinite().all()
    assert torch.equal(scaled.pack_weights(reference_ops)(reference_ops, IMAGE)[0], expected)
    assert (
        compute_relative_error(scaled.pack_weights(fp16_ops)(fp16_ops, IMAGE.half())[0], expected)
        < 1e-2
    )
