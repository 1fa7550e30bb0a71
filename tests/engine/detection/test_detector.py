import pytest
import torch

from hfi import Engine, ImageError, ModelError
from hfi.models.seeded import save_seeded_autoencoder
from tests.support.engines import get_executor
from tests.support.images import create_image
from tests.support.models import TINY_ARCHITECTURE


def test_score_raises_on_decoder_overflow_despite_output_clamp(make_engine):
    engine = make_engine()
    detector, executor = engine._detector, get_executor(engine)
    decoder = detector.jobs[0].autoencoders[0].stages[1]
    executor.backend.load_stage(decoder, 64).func.blocks[-1].conv.bias[0] = torch.inf
    with pytest.raises(ImageError, match="not finite"):
        engine.score(create_image())


def test_scorer_rejects_size_off_latent_grid(make_engine, tmp_path):
    overrides = {
        key: [*value, value[0]]
        for key, value in TINY_ARCHITECTURE.items()
        if isinstance(value, list)
    }
    with pytest.raises(ValueError, match="a multiple of 16"):
        make_engine(ae=save_seeded_autoencoder(TINY_ARCHITECTURE | overrides, tmp_path), size=72)


def test_preprocessed_image_is_scored_once_by_its_own_engine(engine, make_engine):
    preprocessed = engine.preprocess(create_image())
    with pytest.raises(ValueError, match="scored once"):
        make_engine().score(preprocessed)
    assert engine.score(preprocessed).score == engine.score(create_image()).score
    with pytest.raises(ValueError, match="scored once"):
        engine.score(preprocessed)


def test_missing_artifact_directory_offline_is_reported_and_not_created(tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("hfi.models.hub.hf_hub_download", raise_connection_error)
    with pytest.raises(ModelError, match="missing contains no export"):
        Engine(artifacts=tmp_path / "missing", device="cpu")
    assert list(tmp_path.iterdir()) == []
