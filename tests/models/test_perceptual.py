import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hfi.common.artifact_store import ArtifactStore
from hfi.kernels.ops import Ops
from hfi.models import storage
from hfi.models.perceptual import DISCRIMINANT_WEIGHTS
from hfi.models.seeded import create_seeded_vgg


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_discriminant_matches_its_definition(artifacts, dtype, tolerance):
    images = torch.rand(2, 3, 3, 16, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1
    mean, std = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]])[..., None, None]
    x, vgg = (images.flatten(0, 1) - mean) / std, create_seeded_vgg()
    for layer in ("features.0", "features.2"):
        x = F.conv2d(x, vgg[f"{layer}.weight"], vgg[f"{layer}.bias"], padding=1).relu()
    errors = torch.sub(*F.normalize(x).chunk(2)).abs().mean((2, 3)).double().numpy()
    expected = np.prod([(errors[:, c] + 1e-4) ** w for c, w in DISCRIMINANT_WEIGHTS.items()], 0)

    ops, model = Ops("cpu", dtype), storage.load_distance(ArtifactStore(artifacts), "discriminant")
    features, head = (stage.pack_weights(ops) for stage in model.stages)
    (actual,) = head(ops, *features(ops, images[0]), *features(ops, images[1]))
    assert actual.dtype == torch.float32
    assert actual.tolist() == pytest.approx(expected, rel=tolerance)


def test_discriminant_hash_depends_on_its_weights(artifacts, monkeypatch):
    """The hash is the key of cached distances."""
    store = ArtifactStore(artifacts)
    hashes = {storage.load_distance(store, n).weights_hash for n in ("lpips2", "discriminant")}
    monkeypatch.setitem(DISCRIMINANT_WEIGHTS, 0, 0.1)
    assert len({*hashes, storage.load_distance(store, "discriminant").weights_hash}) == 3
