import numpy as np
import pytest

from hfi.models.seeded import create_seeded_autoencoder
from hfi.runtime.pipeline import Pipeline
from hfi.runtime.procedures import Request
from tests.support.engines import count_computed_crops
from tests.support.images import create_image
from tests.support.models import TINY_ARCHITECTURE


@pytest.fixture(scope="module")
def variant_path(tmp_path_factory):
    """The first tiny autoencoder's encoder, with the second's decoder."""
    model, other = (create_seeded_autoencoder(TINY_ARCHITECTURE, seed) for seed in (0, 1))
    model.decoder = other.decoder
    model.save_pretrained(path := tmp_path_factory.mktemp("variant"))
    return str(path)


def test_shared_encoder_saves_crops_and_keeps_evidence(make_engine, tiny_model_paths, variant_path):
    image, paths = create_image(200), [tiny_model_paths[0], variant_path]
    engines = [
        make_engine(ae=ae, method="symmetry", size=None, verdict=True) for ae in (paths, *paths)
    ]
    shared_row, *single_rows = (engine.score(image)[0] for engine in engines)
    for path, row in zip(paths, single_rows, strict=True):
        assert shared_row.per_ae[path] == pytest.approx(row.per_ae[path], rel=1e-3, abs=1e-5)
    shared_count, *single_counts = map(count_computed_crops, engines)
    assert shared_count <= sum(single_counts) - 2


def test_only_equal_distance_requests_of_one_encoder_are_merged(
    make_engine, tiny_model_paths, variant_path
):
    rule = make_engine(ae=[*tiny_model_paths, variant_path], verdict=True)._detector.rule
    first, unrelated, variant, merged = rule.jobs
    black, white = ([np.full((128, 128, 3), value, np.uint8)] for value in (0, 255))
    requests = [
        Request(variant, black),
        Request(unrelated, black),
        Request(first, white),
        Request(first, black),
        Request(variant, white, Pipeline.reconstruct_first_view),
    ]

    def send_requests():
        return (yield requests)

    procedure = rule._encoder_groups.wrap_procedure(send_requests())
    assert [request.job for request in next(procedure)] == [unrelated, first, variant, merged]
    with pytest.raises(StopIteration) as stop:
        procedure.send([np.array(rows) for rows in ([[1]], [[2]], [[4]], [[3, 0]])])
    assert [response.item() for response in stop.value.value] == [0, 1, 2, 3, 4]
