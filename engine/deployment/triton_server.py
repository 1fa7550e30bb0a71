"""A model repository for NVIDIA's Triton Inference Server, around the whole-score graph."""

from pathlib import Path
from typing import NamedTuple

from hfi.common.files import write_atomically
from hfi.common.precision import FP16

MODEL_NAME = "hfi"
# Views of 512 px in one batch: ONNX Runtime keeps gigabytes of FP32 activations for each.
_MAX_VIEWS_AT_512 = 4
_CONFIG_TEMPLATE = """\
name: "{name}"
platform: "onnxruntime_onnx"
max_batch_size: {max_batch_size}
input {{ name: "pixels" data_type: TYPE_UINT8 dims: [{side}, {side}, 3] }}
output {{ name: "score" data_type: TYPE_FP32 dims: [1] reshape {{ shape: [] }} }}
output {{ name: "distances" data_type: TYPE_FP32 dims: [{autoencoders}, {views}] }}
dynamic_batching {{}}
optimization {{
  execution_accelerators {{
    gpu_execution_accelerator {{
      name: "cuda"
      # TF32, ONNX Runtime's default, exceeds the FP32 tolerance of 1e-5.
      parameters {{ key: "use_tf32" value: "0" }}
      parameters {{ key: "prefer_nhwc" value: "{prefer_nhwc:d}" }}
    }}
  }}
}}
instance_group {{ kind: {instance_kind} }}
"""


class GraphSignature(NamedTuple):
    side: int
    autoencoders: int
    views: int


def get_model_path(repository: Path) -> Path:
    return repository / MODEL_NAME / "1" / "model.onnx"


def finalize_repository(repository: Path, signature: GraphSignature) -> None:
    """Adapt the graph at `get_model_path(repository)` to Triton, and write its `config.pbtxt`."""
    is_fused = _fuse_if_fp16(get_model_path(repository))
    max_batch_size = max(
        min(_MAX_VIEWS_AT_512 * 512**2 // signature.side**2 // signature.views, 64), 1
    )
    config = _CONFIG_TEMPLATE.format(
        name=MODEL_NAME,
        max_batch_size=max_batch_size,
        prefer_nhwc=is_fused,
        instance_kind="KIND_GPU" if is_fused else "KIND_AUTO",  # the fusion has no CPU kernel
        **signature._asdict(),
    )
    with write_atomically(repository / MODEL_NAME / "config.pbtxt") as temporary_path:
        temporary_path.write_text(config)


def _fuse_if_fp16(path: Path) -> bool:
    """Applies the onnxruntime backend's GroupNorm fusion in place. Returns whether it applied."""
    import onnx

    from hfi.export.group_norm import fuse_group_norms

    model = onnx.load(path)
    if {entry.key: entry.value for entry in model.metadata_props}["precision"] != FP16.name:
        return False
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(fuse_group_norms(model).SerializeToString())
    return True
