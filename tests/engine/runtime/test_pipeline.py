from hfi.models.seeded import create_seeded_autoencoder
from hfi.runtime.pipeline import Pipeline
from tests.support.engines import get_executor
from tests.support.images import create_image
from tests.support.models import TINY_ARCHITECTURE


def test_pipeline_shares_encoder_only_when_weights_are_equal(
    make_engine, tiny_model_paths, tmp_path
):
    same_encoder_model = create_seeded_autoencoder(TINY_ARCHITECTURE)
    same_encoder_model.decoder.conv_in.weight.mul_(2)
    same_encoder_model.save_pretrained(tmp_path)
    engine = make_engine(ae=[*tiny_model_paths, tmp_path])
    pipeline = Pipeline(get_executor(engine).backend, engine._detector.jobs[0])
    first, other, shared = (pair[0] for pair in pipeline.autoencoders)
    assert first is shared
    assert first is not other
    ensemble_score = engine.score(create_image()).per_ae[str(tmp_path)]["score"]
    assert ensemble_score == make_engine(ae=tmp_path).score(create_image()).score
