import json

import onnx
import onnxruntime
import pytest
from google.protobuf import text_format

from hfi.apps import cli
from hfi.models.probes import create_probe_images
from tests.support.processes import run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "symmetry"},
        {"method": "symmetry", "distance": "discriminant"},
        {"method": "b-hfi", "lowpass": "median"},
    ],
    ids=str,
)
def test_score_graph_on_onnxruntime_matches_engine(
    options, engine_flags, tiny_model_paths, make_engine, tmp_path
):
    arguments = [
        "--onnx",
        str(graph_path := tmp_path / "hfi.onnx"),
        *engine_flags,
        "--ae",
        tiny_model_paths[1],
    ]
    arguments += [word for name, value in options.items() for word in (f"--{name}", value)]
    assert [cli.export(arguments), cli.export(arguments)] == [0, 2]
    session = onnxruntime.InferenceSession(graph_path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["autoencoders"]), metadata["size"]) == (tiny_model_paths, "64")
    for batch_size in (1, 3):
        pixels = create_probe_images(int(metadata["input_side"]), batch_size).numpy()
        score, distances = session.run(["score", "distances"], {"pixels": pixels})
        expected = make_engine(ae=tiny_model_paths, **options).score(pixels)
        assert score == pytest.approx(expected.score, abs=1e-3 if "symmetry" in arguments else 1e-5)
        for v, view in enumerate(json.loads(metadata["views"])):
            assert distances[:, 1, v] == pytest.approx(
                expected.per_ae[tiny_model_paths[1]][view], abs=1e-5
            )


def read_triton_config(repository):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    return text_format.Parse((repository / "hfi/config.pbtxt").read_text(), schema.ModelConfig())


def get_cuda_options(config):
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert accelerator.name == "cuda"
    return dict(accelerator.parameters)


def test_fp32_triton_repository_disables_tf32(engine_flags, tmp_path):
    assert cli.export(["--triton", str(tmp_path), *engine_flags]) == 0
    config = read_triton_config(tmp_path)
    assert get_cuda_options(config) == {"use_tf32": "0", "prefer_nhwc": "0"}
    assert [group.kind == group.KIND_AUTO for group in config.instance_group] == [True]
    session = onnxruntime.InferenceSession(tmp_path / "hfi/1/model.onnx")
    assert session.run(["score"], {"pixels": create_probe_images(64, 2).numpy()})[0].shape == (2,)


def test_fp16_graph_builds_and_its_triton_repository_is_fused(engine_flags, tmp_path):
    graph_path, served_path = tmp_path / "hfi.onnx", tmp_path / "hfi/1/model.onnx"
    outputs = ["--onnx", str(graph_path), "--triton", str(tmp_path)]
    assert cli.export([*outputs, "--precision", "fp16", *engine_flags]) == 0
    config, model = read_triton_config(tmp_path), onnx.load(served_path)
    assert get_cuda_options(config) == {"use_tf32": "0", "prefer_nhwc": "1"}
    assert [group.kind == group.KIND_GPU for group in config.instance_group] == [True]
    assert model.ir_version == 10
    graph = model.graph
    assert sum(node.op_type == "GroupNorm" for node in graph.node) > 10
    # ONNX Runtime accepts the graph, and lacks only the kernel on a CPU.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*GroupNorm"):
        onnxruntime.InferenceSession(served_path, providers=["CPUExecutionProvider"])
    for declared, value in zip(
        [*config.input, *config.output], [*graph.input, *graph.output], strict=True
    ):
        batch, *shape = value.type.tensor_type.shape.dim
        dims = declared.reshape.shape if declared.HasField("reshape") else declared.dims
        assert (declared.name, list(dims)) == (value.name, [side.dim_value for side in shape])
        assert batch.dim_param == "batch"
    pytest.importorskip("tensorrt_rtx")
    code = """
import pathlib, sys
from hfi.export.build_log import inspect_build
print(len(inspect_build(pathlib.Path(sys.argv[1]), {"pixels": (64, 64, 3)}, 4).layers))
"""
    assert int(run_python(code, graph_path)) > 50
