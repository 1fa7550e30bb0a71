"""A stage: a tree of frozen dataclasses over tensors, which runs on any `Ops`."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hfi.kernels.layers import Conv, Norm
from hfi.kernels.ops import Ops

Shape = tuple[int, ...]

# Stored name -> class. Deserialization instantiates only these classes.
_NODE_CLASSES: dict[str, type] = {"Conv": Conv, "Norm": Norm}


def register_node[Node: type](name: str) -> Callable[[Node], Node]:
    """Register a dataclass as a node of stored stages. Stored names must never change.

    `name` is the class's stored name. A field is stored under its `stored_name` metadata if it has
    any, and otherwise under its own name.
    """

    def register_class(node: Node) -> Node:
        _NODE_CLASSES[name] = node
        return node

    return register_class


class Stage(ABC):
    """The unit of export, which a backend turns into a function on tensors."""

    supports_dynamic_size: ClassVar[bool] = True  # whether one graph serves every image size
    file: Path | None = None  # the file that its tensors are memory-mapped from

    @property
    @abstractmethod
    def role(self) -> str:
        """encoder, decoder, features or distance."""

    @abstractmethod
    def get_input_shapes(self, size: int) -> dict[str, Shape]:
        """Return each input's name and shape, without the batch axis, for images of side `size`."""

    @abstractmethod
    def get_output_names(self) -> list[str]:
        """Each output's name."""

    @abstractmethod
    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run a stage that `pack_weights` has prepared for `ops`."""

    def pack_weights(self, ops: Ops) -> Self:
        packed: Self = _pack_node(self, ops)
        return packed

    @cached_property
    def name(self) -> str:
        """The role and a content hash: equal stages, such as a shared encoder, have equal names."""
        return f"{self.role}-{compute_digest(*serialize_stage(self))[:16]}"


def _pack_node(node: Any, ops: Ops) -> Any:
    if isinstance(node, Conv):
        return ops.pack_weights(node)
    if isinstance(node, Tensor):
        return node.to(ops.device, copy=True)  # a copy, so that the file's mapping can close
    if isinstance(node, tuple):
        return tuple(_pack_node(child, ops) for child in node)
    if is_dataclass(node) and not isinstance(node, type):
        return replace(
            node, **{f.name: _pack_node(getattr(node, f.name), ops) for f in fields(node)}
        )
    return node


def _get_field_names(node_class: type) -> dict[str, str]:
    """Each field's stored name -> its attribute name."""
    return {f.metadata.get("stored_name", f.name): f.name for f in fields(node_class)}


def serialize_stage(stage: Stage) -> tuple[str, dict[str, Tensor]]:
    """Return the structure as JSON, and the tensors that it references."""
    tensors: dict[str, Tensor] = {}
    stored_names = {node: name for name, node in _NODE_CLASSES.items()}

    def serialize_node(node: Any, path: str) -> Any:
        if isinstance(node, Tensor):
            tensors[path] = node.contiguous()
            return {"tensor": path}
        if isinstance(node, tuple):
            return [serialize_node(child, f"{path}.{i}") for i, child in enumerate(node)]
        if is_dataclass(node):
            children = {
                stored_name: serialize_node(getattr(node, name), f"{path}.{stored_name}")
                for stored_name, name in _get_field_names(type(node)).items()
            }
            return {"node": stored_names[type(node)], **children}
        return node

    return json.dumps(serialize_node(stage, stage.role)), tensors


def deserialize_stage(structure: str, tensors: Mapping[str, Tensor]) -> Stage:
    def deserialize_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(deserialize_node, node))
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return tensors[node["tensor"]]
        node_class = _NODE_CLASSES[node.pop("node")]
        names = _get_field_names(node_class)
        return node_class(**{names[key]: deserialize_node(child) for key, child in node.items()})

    stage: Stage = deserialize_node(json.loads(structure))
    return stage


def compute_digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of `text` and of the tensors' names, shapes and FP32 values."""
    hasher = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}{tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().to(torch.float32).contiguous().numpy().tobytes())
    return hasher.hexdigest()
