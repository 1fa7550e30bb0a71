"""The geometry of one convolution call, apart from its batch size."""

from typing import NamedTuple, Self

from hfi.kernels.layers import Conv, ConvKind


class ConvGeometry(NamedTuple):
    """A convolution as it is executed. `up` is a transposed convolution with merged taps."""

    kernel_size: int
    downsample_factor: int = 1
    upsample_factor: int = 1
    padding: int = 0  # on every side
    end_padding: int = 0  # on the right and bottom only

    @property
    def stride(self) -> int:
        return self.downsample_factor * self.upsample_factor

    @property
    def is_transposed(self) -> bool:
        return self.upsample_factor > 1


def get_conv_geometry(kind: ConvKind, kernel_size: int) -> ConvGeometry:
    if kind == "up":
        return ConvGeometry(4, upsample_factor=2, padding=1)
    if kind == "down":
        return ConvGeometry(kernel_size, downsample_factor=2, end_padding=1)
    return ConvGeometry(kernel_size, padding=kernel_size // 2)


class ConvShape(NamedTuple):
    in_channels: int
    out_channels: int
    kernel_size: int
    kind: ConvKind
    height: int  # of the input
    width: int
    has_norm: bool = False  # GroupNorm and SiLU of the input
    has_residual: bool = False
    has_relu: bool = False

    @classmethod
    def from_conv(
        cls, conv: Conv, height: int, width: int, has_norm: bool, has_residual: bool
    ) -> Self:
        """`conv` has the stored weight layout, (out, in, k, k)."""
        out_channels, in_channels, kernel_size = conv.weight.shape[:3]
        flags = has_norm, has_residual, conv.relu
        return cls(in_channels, out_channels, kernel_size, conv.kind, height, width, *flags)

    @property
    def geometry(self) -> ConvGeometry:
        return get_conv_geometry(self.kind, self.kernel_size)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        up, down = self.geometry.upsample_factor, self.geometry.downsample_factor
        return self.out_channels, self.height * up // down, self.width * up // down

    @property
    def needs_moments(self) -> bool:
        """Whether a GroupNorm usually follows. None follows VGG's layers or a projection."""
        return not self.has_relu and (self.kernel_size == 3 or self.has_residual)

    def __str__(self) -> str:
        """The layer's key in stored timings."""
        flags = {"norm": self.has_norm, "residual": self.has_residual, "relu": self.has_relu}
        return " ".join(
            [
                f"{self.kernel_size}x{self.kernel_size} {self.kind}",
                f"{self.in_channels}>{self.out_channels} at {self.height}x{self.width}",
                *(name for name, is_set in flags.items() if is_set),
            ]
        )
