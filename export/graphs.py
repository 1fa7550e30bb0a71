"""Exports stages to ONNX graphs, and verifies each against the FP32 reference before storing it."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hfi.common import versions
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import ArtifactError
from hfi.common.extras import report_missing_extras
from hfi.common.log import log
from hfi.common.precision import Precision
from hfi.export.ops import ExportOps
from hfi.kernels.ops import Ops
from hfi.models.probes import create_probe_images
from hfi.models.stage import Stage
from hfi.models.torch_defaults import use_torch_defaults

if TYPE_CHECKING:
    import onnx

_TRACE_SIZE, _CHECK_SIZE = 96, 64  # different, to detect an axis that became static


def get_or_export_graph(
    store: ArtifactStore, stage: Stage, size: int, precision: Precision
) -> Path:
    """Return the stage's graph, with a dynamic batch and, for most stages, height and width."""
    fixed_size = None if stage.supports_dynamic_size else size
    name = "-".join(str(part) for part in (stage.name, fixed_size, precision.name) if part)
    cache_key = {
        "weights": stage.name,
        "size": fixed_size,
        "precision": precision.name,
        "opset": precision.opset,
        "version": versions.GRAPHS,
    }

    def export_graph(path: Path) -> None:
        log.info("exporting the %s to ONNX in %s", stage.role, precision.name)
        with report_missing_extras(), use_torch_defaults():
            _write_graph(stage, fixed_size, precision, path)

    return store.get_or_create_file(f"onnx/{name}.onnx", cache_key, export_graph)


class _StageModule(nn.Module):
    def __init__(self, stage: Stage, ops: Ops) -> None:
        super().__init__()
        self.stage, self.ops = stage.pack_weights(ops), ops

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.stage(self.ops, *inputs)


@torch.no_grad()
def _write_graph(stage: Stage, size: int | None, precision: Precision, path: Path) -> None:
    from hfi.export.strict_evaluator import StrictEvaluator

    dtype = precision.dtype
    input_names = list(stage.get_input_shapes(size or _TRACE_SIZE))
    trace_inputs = _create_example_inputs(stage, size or _TRACE_SIZE, 2, dtype)
    dynamic_axes = [
        {0: "batch"} | ({} if size else {2: f"{name}_height", 3: f"{name}_width"})
        for name in input_names
    ]
    module = _StageModule(stage, ExportOps("cpu", dtype))
    model = convert_to_onnx(
        module, trace_inputs, input_names, dynamic_axes, stage.get_output_names(), precision.opset
    )

    inputs = _create_example_inputs(stage, size or _CHECK_SIZE, 1, dtype)
    evaluator = StrictEvaluator(model)
    outputs = evaluator([x.numpy() for x in inputs])
    if not math.isfinite(evaluator.peak_magnitude):
        raise ArtifactError(f"{stage.name} overflows FP16: use precision fp32")
    expected_outputs = _StageModule(stage, Ops())(
        *(x.float() if x.is_floating_point() else x for x in inputs)
    )
    for output, expected in zip(outputs, expected_outputs, strict=True):
        error = float((torch.tensor(output).float() - expected).norm() / expected.norm())
        if not error <= precision.graph_tolerance:
            raise ArtifactError(
                f"graph check failed: relative error {error:.1e} exceeds tolerance "
                f"{precision.graph_tolerance:g} (stage={stage.name}, precision={precision.name})"
            )
    path.write_bytes(model.SerializeToString())


def _create_example_inputs(
    stage: Stage, size: int, batch_size: int, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """Return inputs with the stage's shapes and a natural image's spectrum."""
    examples = []
    for i, shape in enumerate(stage.get_input_shapes(size).values()):
        planes = (
            create_probe_images(shape[1], math.ceil(batch_size * shape[0] / 3))
            .permute(0, 3, 1, 2)
            .flatten(0, 1)
        )
        x = planes[: batch_size * shape[0]].view(batch_size, *shape).roll(i, 1) / 127.5 - 1
        examples.append(x.to(dtype))
    return tuple(examples)


def convert_to_onnx(
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    input_names: list[str],
    dynamic_axes: list[dict[int, str]],
    output_names: list[str],
    opset: int,
) -> "onnx.ModelProto":
    """Export a module whose `forward` takes `*inputs`.

    `dynamic_axes` maps axis index to axis name, for each input.
    """
    dynamic_shapes = tuple(
        dict.fromkeys(axis_names, torch.export.Dim.DYNAMIC) for axis_names in dynamic_axes
    )
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                module.eval(),
                inputs,
                input_names=input_names,
                output_names=output_names,
                opset_version=opset,
                dynamic_shapes=(dynamic_shapes,),
                optimize=False,
                verbose=False,
            )
            assert program is not None
            _optimize_program(program)
    except torch.onnx.OnnxExporterError as error:
        raise ArtifactError(f"ONNX export failed: {error.__cause__ or error}") from error
    program.rename_axes(
        {
            value.shape[axis].value: name  # type: ignore[index, union-attr, misc]
            for value, axis_names in zip(program.model.graph.inputs, dynamic_axes, strict=True)
            for axis, name in axis_names.items()
        }
    )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    return model


def _optimize_program(program: torch.onnx.ONNXProgram) -> None:
    """The optimizer drops `x + eps` as `x + 0` for an eps up to 1e-8, and 0 / 0 then gives NaN.

    It does not rewrite Sum, so floating-point Add nodes are renamed to Sum while it runs.
    """
    for node in program.model.graph:
        if node.op_type == "Add" and (dtype := node.outputs[0].dtype) and dtype.is_floating_point():
            node.op_type = "Sum"
    program.optimize()
    for node in program.model.graph:
        if node.op_type == "Sum" and len(node.inputs) == 2:
            node.op_type = "Add"


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its own internals, none of which the user can act on."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
