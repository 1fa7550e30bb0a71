import ast

import numpy as np
import pytest

from hfi.benchmarks.accuracy import fit_distance
from hfi.common.artifact_store import ArtifactStore
from hfi.models import registry
from hfi.models.perceptual import DISCRIMINANT_WEIGHTS
from tests.support.images import write_images


def test_fit_reproduces_shipped_weights(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["fit_distance"])
    fit_distance.main()
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1]) == DISCRIMINANT_WEIGHTS


@pytest.mark.slow
def test_measure_tiles_gives_log_ratios_of_each_class(
    artifacts, tiny_model_paths, tmp_path, monkeypatch
):
    monkeypatch.setitem(registry.REGISTRY, "sd2", registry.resolve_sources(tiny_model_paths[0])[0])
    write_images(tmp_path, 2, side=264)
    tiles = fit_distance.measure_tiles(ArtifactStore(artifacts), tmp_path, {"sd2": tmp_path})
    assert tiles.log_ratios.shape[1:] == (2, 64)
    assert np.isfinite(tiles.log_ratios).all()
    assert set(tiles.image_index[~tiles.is_generated]) == {0, 1}
    assert set(tiles.image_index[tiles.is_generated]) == {2, 3}
