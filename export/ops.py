"""The operations in the form that ONNX runtimes run best. Each is checked against `Ops`."""

import torch.nn.functional as F
from torch import Tensor

from hfi.kernels.layers import Activation, Conv
from hfi.kernels.ops import Ops


class ExportOps(Ops):
    def apply_attention(self, x: Tensor, query: Conv, out: Conv, residual: Tensor) -> Activation:
        # All in (N, T, C), which is the memory order of channels-last. With the projections as
        # convolutions, TensorRT would transpose before and after each product.
        kv, skip = (t.permute(0, 2, 3, 1).flatten(1, 2) for t in (x, residual))
        keys = kv.float()  # one cast serves both sides of the FP32 logits
        q = F.linear(keys, query.weight.flatten(1).float(), query.bias.float())
        attended = (q @ keys.transpose(1, 2)).softmax(-1).to(x.dtype) @ kv
        y = F.linear(attended, out.weight.flatten(1), out.bias) + skip
        return Activation(y.reshape(-1, x.shape[2], x.shape[3], x.shape[1]).permute(0, 3, 1, 2))
