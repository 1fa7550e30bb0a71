import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16
from hfi.export.graphs import get_or_export_graph
from hfi.export.group_norm import fuse_group_norms
from hfi.export.strict_evaluator import StrictEvaluator, TorchOperator
from hfi.models import storage
from hfi.models.registry import resolve_sources
from tests.support.models import compute_relative_error


class GroupNorm(OpRun):
    """A test double from ONNX Runtime's specification; the real operator has no CPU kernel."""

    op_domain = "com.microsoft"

    def _run(self, x, gamma, beta, activation, channels_last, epsilon, groups):
        assert (channels_last, gamma.dtype) == (1, np.float32)
        planes = torch.tensor(x).float().permute(0, 3, 1, 2)
        y = F.group_norm(planes, groups, torch.tensor(gamma), torch.tensor(beta), epsilon)
        return ((F.silu(y) if activation else y).permute(0, 2, 3, 1).half().numpy(),)


@pytest.mark.slow
def test_fuse_group_norms_preserves_output(tiny_model_paths, artifacts):
    store = ArtifactStore(artifacts)
    path = get_or_export_graph(
        store,
        storage.load_autoencoder(store, resolve_sources(tiny_model_paths[0])[0]).stages[1],
        64,
        FP16,
    )
    fused, latent = fuse_group_norms(onnx.load(path)), torch.randn(2, 4, 8, 8).half().numpy()
    silu_flags = [node.attribute[0].i for node in fused.graph.node if node.op_type == "GroupNorm"]
    assert (sum(silu_flags) > 5, silu_flags.count(0)) == (True, 1)
    evaluator = ReferenceEvaluator(fused, new_ops=[GroupNorm, *TorchOperator.__subclasses__()])
    (actual,) = evaluator.run(None, {"latent": latent})
    (expected,) = StrictEvaluator(onnx.load(path))([latent])
    assert compute_relative_error(actual, expected) < 1e-2
    # The real runtime accepts the graph, and lacks only the kernel.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*GroupNorm"):
        onnxruntime.InferenceSession(fused.SerializeToString(), providers=["CPUExecutionProvider"])
