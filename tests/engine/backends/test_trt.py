"""A plan cannot be loaded without a GPU, so these tests use test doubles.

The doubles check each call against the real bindings' signatures. That shows that the calls are
well formed, not that they work.
"""

import re
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from hfi import BackendError
from hfi.backends.trt import PlanRunner, Workspace
from hfi.common.precision import FP16
from hfi.export.tensorrt_api import TensorRT

trt = pytest.importorskip("tensorrt_rtx")
TYPES_BY_ANNOTATION = {
    "str": str,
    "Int": int,
    "int": int,
    "Dims": tuple,
    "tuple": tuple,
    "uffer": bytes,
    "Strategy": trt.ExecutionContextAllocationStrategy,
}


def matches_signature(method, arguments):
    for signature in re.findall(r"\(self: [\w.]+(.*?)\) ->", method.__doc__):
        parameters = signature.split(", ")[1:]
        required = [parameter for parameter in parameters if "=" not in parameter]
        if len(required) <= len(arguments) <= len(parameters) and all(
            any(
                annotation in parameter.partition(":")[2] and isinstance(value, python_type)
                for annotation, python_type in TYPES_BY_ANNOTATION.items()
            )
            for parameter, value in zip(parameters, arguments, strict=False)
        ):
            return True
    return False


class SignatureCheckingDouble:
    def __init__(self, real, calls, **return_values):
        self.real, self.calls, self.return_values = real, calls, return_values

    def __getattr__(self, name):
        member, return_value = getattr(self.real, name), self.return_values.get(name, True)
        if isinstance(member, property):
            return return_value

        def call_member(*arguments):
            assert matches_signature(member, arguments), (
                f"{name}{arguments} does not match {member.__doc__}"
            )
            self.calls.append((name, *arguments))
            return return_value(*arguments) if callable(return_value) else return_value

        return call_member


@pytest.fixture
def create_plan_runner(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=7))

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def create_runner(calls, **return_values):
        return_values |= {
            "get_tensor_shape": trt.Dims([2, 5]),
            "update_device_memory_size_for_shapes": 64,
        }
        engine = SignatureCheckingDouble(
            trt.ICudaEngine,
            calls,
            get_tensor_dtype=trt.DataType.HALF,
            create_execution_context=SignatureCheckingDouble(
                trt.IExecutionContext, calls, **return_values
            ),
        )
        library = TensorRT("tensorrt_rtx")
        monkeypatch.setattr(
            trt,
            "Runtime",
            lambda _, real=trt.Runtime: SignatureCheckingDouble(
                real, calls, deserialize_cuda_engine=engine
            ),
        )
        return PlanRunner(library, b"plan", ["image"], ["latent"], [2, 16], Workspace())

    return create_runner


def test_plan_runner_calls_match_real_signatures(create_plan_runner):
    runner, x = create_plan_runner(calls := []), torch.zeros(2, 3)
    (first,), (second,) = runner(x), runner(x)
    assert (first.shape, first.dtype) == ((2, 5), torch.float16)
    assert first.data_ptr() != second.data_ptr()
    assert ("set_tensor_address", "latent", second.data_ptr()) in calls
    assert calls.count(("set_input_shape", "image", (2, 3))) == 1
    assert calls[-1] == ("execute_async_v3", 7)


def test_plan_runner_selects_profile_by_batch_size_and_shares_workspace(create_plan_runner):
    runner = create_plan_runner(calls := [])
    for batch_size in (16, 3, 2, 1):
        runner(torch.zeros(batch_size, 3))
    profiles = [call[1] for call in calls if call[0] == "set_optimization_profile_async"]
    assert profiles == [1, 1, 0, 0]
    assert len({call[1] for call in calls if call[0] == "set_device_memory"}) == 1


def test_workspace_retains_only_buffers_captured_in_a_graph(monkeypatch):
    workspace, cpu = Workspace(), torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    uncaptured = weakref.ref(workspace.get_buffer(8, cpu))
    workspace.get_buffer(16, cpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    captured = weakref.ref(workspace.get_buffer(16, cpu))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    workspace.get_buffer(32, cpu)
    assert (uncaptured() is None, captured() is None) == (True, False)


@pytest.mark.parametrize("call", ["set_input_shape", "set_tensor_address", "execute_async_v3"])
def test_plan_runner_raises_when_a_call_returns_false(create_plan_runner, call):
    with pytest.raises(BackendError, match="TensorRT could not"):
        create_plan_runner([], **{call: False})(torch.zeros(2, 3))


@pytest.mark.parametrize("stored", [b"valid", b"unreadable", b"mismatched"])
def test_build_plan_replaces_rejected_timing_cache(stored, tmp_path, caplog):
    """TensorRT-RTX ignores timing caches, so the builder is a double with TensorRT's behavior."""

    def create_timing_cache(content):
        if content == b"unreadable":
            return None
        return SimpleNamespace(content=content, serialize=lambda: content + b" updated")

    library = TensorRT("tensorrt_rtx")
    library.api = MagicMock()
    builder = library.api.Builder.return_value
    builder.build_serialized_network.return_value = b"plan"
    config = builder.create_builder_config.return_value
    config.create_timing_cache = create_timing_cache
    config.set_timing_cache = lambda cache, _: cache.content != b"mismatched"
    (path := tmp_path / "timing.cache").write_bytes(stored)
    assert library.build_plan(tmp_path / "graph.onnx", {"x": (3,)}, [2], FP16, path) == b"plan"
    assert path.read_bytes() == (b"valid updated" if stored == b"valid" else b" updated")
    assert ("rejected the timing cache" in caplog.text) == (stored != b"valid")
