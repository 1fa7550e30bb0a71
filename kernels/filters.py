"""Low-pass filters, and the views of an image that a method compares."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

# Each filter's parameters and their defaults. `range` is on the scale of pixels in [0, 1];
# `cutoff` is the highest DCT index that is retained, on each axis.
FILTERS: dict[str, dict[str, float]] = {
    "gaussian": {"k": 3, "sigma": 0.8},
    "box": {"k": 3},
    "median": {"k": 3},
    "bilateral": {"k": 3, "sigma": 0.8, "range": 0.3},
    "dct": {"cutoff": 36},
}
MAX_KERNEL_SIZE = 63  # reflection padding must be less than the smallest image's side
MAX_WINDOW_SIZE = 15  # median and bilateral unroll k * k shifted copies


@dataclass(frozen=True)
class Lowpass:
    kind: str
    k: int = 0
    sigma: float = 0.0
    range: float = 0.0
    cutoff: float = 0.0

    @classmethod
    def parse_spec(cls, text: str) -> "Lowpass":
        """Parse a spec such as `gaussian`, `gaussian:k=5,sigma=1.1` or `dct:cutoff=64`."""
        kind, _, options = (part.strip() for part in text.partition(":"))
        if kind not in FILTERS:
            raise ValueError(f"unknown lowpass {kind!r}; expected one of {', '.join(FILTERS)}")
        values = dict(FILTERS[kind])
        for option in filter(None, options.split(",")):
            name, _, value = (part.strip() for part in option.partition("="))
            if name not in values:
                raise ValueError(f"lowpass {kind} takes {', '.join(values)}; got {name!r}")
            try:
                values[name] = float(value)
            except ValueError:
                raise ValueError(f"lowpass {name} must be a number; got {value!r}") from None
            if not 0 < values[name] < math.inf:
                raise ValueError(f"lowpass {name} must be positive and finite; got {value}")
        k = values.pop("k", 0)
        max_k = MAX_KERNEL_SIZE if kind in ("gaussian", "box") else MAX_WINDOW_SIZE
        if k and not (k % 2 == 1 and 3 <= k <= max_k):
            raise ValueError(f"lowpass k must be odd, from 3 to {max_k}; got {k:g}")
        return cls(kind, int(k), **values)

    def __str__(self) -> str:
        return f"{self.kind}:" + ",".join(f"{n}={getattr(self, n):g}" for n in FILTERS[self.kind])

    def compute_taps(self) -> NDArray[np.float64] | None:
        """Return the (k,) weights along one axis, or None unless it is a separable convolution."""
        if self.kind == "box":
            return np.full(self.k, 1 / self.k)
        if self.kind == "gaussian":
            gaussian = np.exp(-0.5 * ((np.arange(self.k) - self.k // 2) / self.sigma) ** 2)
            return np.asarray(gaussian / gaussian.sum())
        return None

    def __call__(self, x: Tensor) -> Tensor:
        """Filter (N, 3, S, S) in [0, 1]. Borders follow OpenCV's."""
        if self.kind == "dct":
            return self._apply_dct_lowpass(x)
        size, k, radius = x.shape[-1], self.k, self.k // 2
        padded = F.pad(x, (radius,) * 4, mode="replicate" if self.kind == "median" else "reflect")
        if (taps := self.compute_taps()) is not None:
            # Sums of slices: a GPU library would be free to run a convolution in TF32.
            rows = _sum_tensors([float(t) * padded[:, :, i : i + size] for i, t in enumerate(taps)])
            return _sum_tensors([float(t) * rows[..., i : i + size] for i, t in enumerate(taps)])
        window = {
            (i - radius, j - radius): padded[:, :, i : i + size, j : j + size]
            for i in range(k)
            for j in range(k)
        }
        if self.kind == "median":
            upper_half = torch.stack(list(window.values()), -1).topk(k * k // 2 + 1).values
            return upper_half[..., -1]
        disk = {
            offset: neighbor for offset, neighbor in window.items() if math.hypot(*offset) <= radius
        }
        weights = [
            torch.exp(-0.5 * ((neighbor - x).abs().sum(1, keepdim=True) / self.range) ** 2)
            * math.exp(-0.5 * (math.hypot(*offset) / self.sigma) ** 2)
            for offset, neighbor in disk.items()
        ]
        weighted = [w * neighbor for w, neighbor in zip(weights, disk.values(), strict=True)]
        return _sum_tensors(weighted) / _sum_tensors(weights)

    def _apply_dct_lowpass(self, x: Tensor) -> Tensor:
        size = int(x.shape[-1])
        frequencies = torch.arange(min(int(self.cutoff) + 1, size), device=x.device)[:, None]
        # The angle is reduced in integers, where FP32 would lose its last digits.
        angle_indices = frequencies * (2 * torch.arange(size, device=x.device) + 1) % (4 * size)
        basis = torch.cos(angle_indices.float() * (math.pi / (2 * size)))  # (kept, S)
        projection = basis.T @ (basis / (basis * basis).sum(1, keepdim=True))
        return (projection @ x @ projection).clamp(0, 1)


def _sum_tensors(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class View:
    """The crop shifted right and down by `shift`, optionally rotated 180 degrees, then filtered."""

    filters: tuple[Lowpass, ...] = ()
    shift: int = 0
    is_rotated: bool = False

    def __str__(self) -> str:
        steps = ["x"]
        if self.shift:
            steps.append(f"shift:{self.shift}")
        if self.is_rotated:
            steps.append("turned")
        return " ".join([*steps, *map(str, self.filters)])


def get_view_margin(views: tuple[View, ...]) -> int:
    """Return how many pixels the views read beyond the crop's right and bottom edges."""
    return max(view.shift for view in views)
