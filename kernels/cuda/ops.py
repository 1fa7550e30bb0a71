"""The operations on a CUDA device."""

from collections.abc import Callable

import torch
from torch import Tensor

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda import attention
from hfi.kernels.cuda.conv.base import Algorithm, ConvInputs, PackedConv
from hfi.kernels.cuda.conv.cudnn import Cudnn
from hfi.kernels.cuda.epilogue import apply_epilogue
from hfi.kernels.cuda.layout import to_channels_last
from hfi.kernels.cuda.lpips import compute_lpips
from hfi.kernels.cuda.moments import compute_affine
from hfi.kernels.cuda.norm import apply_affine_norm
from hfi.kernels.cuda.pooling import apply_max_pool
from hfi.kernels.cuda.views import ViewTables, compute_views, create_view_tables
from hfi.kernels.filters import View, get_view_margin
from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops


class CudaOps(Ops):
    """After a first call with the same shapes, every operation can be captured in a CUDA graph.

    `select_algorithm` maps a convolution's shape and batch size to the algorithm that runs it.
    """

    def __init__(
        self,
        device: torch.device | str,
        dtype: torch.dtype,
        select_algorithm: Callable[[ConvShape, int], Algorithm] = lambda *_: Cudnn(),
    ) -> None:
        super().__init__(device, dtype)
        self._select_algorithm = select_algorithm
        self._view_tables: dict[tuple[View, ...], ViewTables | None] = {}

    def pack_weights(self, conv: Conv) -> Conv:
        return PackedConv(**vars(conv))

    def compute_views(self, pixels: Tensor, views: tuple[View, ...]) -> Tensor:
        if views not in self._view_tables:
            self._view_tables[views] = create_view_tables(views, self.device)
        if (tables := self._view_tables[views]) is None:
            return to_channels_last(super().compute_views(pixels, views))
        return compute_views(pixels, tables, pixels.shape[1] - get_view_margin(views), self.dtype)

    def apply_conv(
        self,
        x: Activation,
        conv: Conv,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> Activation:
        assert isinstance(conv, PackedConv), "conv must come from place()"
        if norm is not None and not norm.is_fusable:
            x, norm = Activation(self.apply_norm(x, norm, latent)), None
        batch_size, _, height, width = x.values.shape
        shape = ConvShape.from_conv(conv, height, width, norm is not None, residual is not None)
        inputs = ConvInputs(
            to_channels_last(x.values),
            None if norm is None else _compute_norm_affine(x, norm),
            None if residual is None else to_channels_last(residual),
        )
        return conv.run_conv(self._select_algorithm(shape, batch_size), shape, inputs)

    def apply_norm(self, x: Activation, norm: Norm, latent: Tensor | None = None) -> Tensor:
        affine, modulation = _compute_norm_affine(x, norm), self.compute_modulation(norm, latent)
        return apply_affine_norm(to_channels_last(x.values), affine, norm.silu, modulation)

    def compute_attention(self, queries: Tensor, x: Tensor) -> Tensor:
        mixed = attention.compute_attention(
            *(t.permute(0, 2, 3, 1).flatten(1, 2) for t in (queries, x))
        )
        return torch.unflatten(mixed, 1, x.shape[2:]).permute(0, 3, 1, 2)

    def apply_max_pool(self, x: Tensor) -> Tensor:
        return apply_max_pool(to_channels_last(x))

    def compute_lpips(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        return compute_lpips(to_channels_last(a), to_channels_last(b), weight)


def _compute_norm_affine(x: Activation, norm: Norm) -> Tensor:
    moments = x.moments
    if moments is None:
        moments = apply_epilogue(to_channels_last(x.values), None, None, False, needs_moments=True)
    assert moments is not None
    return compute_affine(moments, norm)
