import shutil

import torch

from hfi.common.artifact_store import ArtifactStore
from hfi.models import storage
from hfi.models.seeded import create_seeded_vgg, save_seeded_autoencoder
from tests.support.images import create_image
from tests.support.models import TINY_ARCHITECTURE


def test_storage_reloads_changed_weights_and_serves_deleted_ones(
    make_engine, tiny_model_paths, tmp_path
):
    path = tmp_path / "vae"
    expected = [make_engine(ae=ae).score(create_image()).score[0] for ae in tiny_model_paths]
    for seed in (0, 1):
        assert (
            make_engine(ae=save_seeded_autoencoder(TINY_ARCHITECTURE, path, seed))
            .score(create_image())
            .score
            == expected[seed]
        )
    shutil.rmtree(path)
    assert make_engine(ae=path).score(create_image()).score == expected[1]


def test_stored_weights_are_independent_of_default_dtype(make_engine, engine, tmp_path):
    storage.load_distance(ArtifactStore(tmp_path), "lpips2", create_seeded_vgg)
    image, expected = create_image(), engine.score(create_image()).score
    torch.set_default_dtype(torch.float16)
    try:
        assert make_engine(artifacts=tmp_path).score(image).score == expected
        assert torch.get_default_dtype() == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)
