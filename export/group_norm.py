"""Rewrites a graph's GroupNorms for ONNX Runtime's CUDA provider.

It has no kernel for ONNX's GroupNormalization, and would run each as FP32 primitives. Its own
`com.microsoft.GroupNorm` is one channels-last kernel with SiLU fused in. With `prefer_nhwc` the
convolutions are channels-last too, and its optimizer cancels the transposes that are added here.
"""

from collections import defaultdict

import onnx
from onnx import helper


def fuse_group_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    """Modify `model` in place, and return it."""
    inferred_graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in inferred_graph.value_info}
    consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            consumers[name].append(node)

    nodes: list[onnx.NodeProto] = []
    fused_outputs: set[str] = set()
    for node in model.graph.node:
        if node.output[0] in fused_outputs:
            continue
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        shape = shapes.get(node.output[0], [])
        # The kernel requires a 4D input and an even channel count in each group.
        if (
            node.op_type != "GroupNormalization"
            or len(shape) != 4
            or shape[1].dim_value // attributes["num_groups"] % 2
        ):
            nodes.append(node)
            continue
        silu_nodes = _find_silu_nodes(node.output[0], consumers)
        fused_outputs.update(part.output[0] for part in silu_nodes)
        output = (silu_nodes[-1] if silu_nodes else node).output[0]
        x, scale, bias, y = (f"{output}_{part}" for part in ("x", "scale", "bias", "y"))
        nodes += [
            helper.make_node("Transpose", node.input[:1], [x], perm=[0, 2, 3, 1]),
            helper.make_node("Cast", [node.input[1]], [scale], to=onnx.TensorProto.FLOAT),
            helper.make_node("Cast", [node.input[2]], [bias], to=onnx.TensorProto.FLOAT),
            helper.make_node(
                "GroupNorm",
                [x, scale, bias],
                [y],
                domain="com.microsoft",
                activation=int(bool(silu_nodes)),
                channels_last=1,
                epsilon=attributes.get("epsilon", 1e-5),
                groups=attributes["num_groups"],
            ),
            helper.make_node("Transpose", [y], [output], perm=[0, 3, 1, 2]),
        ]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def _find_silu_nodes(name: str, consumers: dict[str, list[onnx.NodeProto]]) -> list[onnx.NodeProto]:
    """Return the Sigmoid and Mul of `x * sigmoid(x)`, if they are the only consumers of `x`."""
    if [node.op_type for node in consumers[name]] != ["Sigmoid", "Mul"]:
        return []
    sigmoid, product = consumers[name]
    return [sigmoid, product] if consumers[sigmoid.output[0]] == [product] else []
