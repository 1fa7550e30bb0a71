import numpy as np
import onnx
import pytest
import torch

from hfi import ArtifactError
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16, FP32
from hfi.export import graphs
from hfi.export.strict_evaluator import StrictEvaluator
from hfi.models import storage
from hfi.models.convert import convert_autoencoder
from hfi.models.seeded import create_seeded_autoencoder
from tests.support.models import TINY_ARCHITECTURE


@pytest.mark.slow
def test_export_discards_graph_that_overflows(tmp_path):
    model = create_seeded_autoencoder(TINY_ARCHITECTURE)
    model.encoder.conv_in.weight.mul_(2e5)
    with pytest.raises(ArtifactError, match="overflows FP16"):
        graphs.get_or_export_graph(
            ArtifactStore(tmp_path), convert_autoencoder(model, 4, 8)[0], 64, FP16
        )
    assert list((tmp_path / "onnx").iterdir()) == []


@pytest.mark.parametrize("precision", [FP32, FP16], ids=["fp32", "fp16"])
def test_export_preserves_division_epsilon(artifacts, precision):
    store = ArtifactStore(artifacts)
    distance = storage.load_distance(store, "lpips2").stages[1]
    evaluator = StrictEvaluator(
        onnx.load(graphs.get_or_export_graph(store, distance, 64, precision))
    )
    dtype = precision.dtype
    zero_features = [
        torch.zeros(1, *shape, dtype=dtype).numpy()
        for shape in distance.get_input_shapes(64).values()
    ]
    assert evaluator(zero_features)[0].tolist() == [0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [FP32, FP16], ids=["fp32", "fp16"])
def test_discriminant_graph_is_positive_on_inactive_channels(artifacts, precision):
    store = ArtifactStore(artifacts)
    distance = storage.load_distance(store, "discriminant").stages[1]
    graph = onnx.load(graphs.get_or_export_graph(store, distance, 64, precision))
    zeros = torch.zeros(1, 64, 64, 64, dtype=precision.dtype).numpy()
    (result,) = StrictEvaluator(graph)([zeros, zeros])
    assert result == pytest.approx(1e-4 ** distance.weights[0].sum().item(), rel=1e-4)


def test_convert_to_onnx_preserves_small_constants():
    class AddEpsilon(torch.nn.Module):
        def forward(self, *inputs):
            (x,) = inputs
            return x + 1e-15, 1e-9 + x, x + torch.tensor(1e-12)

    x = torch.zeros(2, 3)
    model = graphs.convert_to_onnx(AddEpsilon(), (x,), ["x"], [{0: "batch"}], list("abc"), 18)
    assert np.array_equal(StrictEvaluator(model)([x.numpy()]), torch.stack(AddEpsilon()(x)))
