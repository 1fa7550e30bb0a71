"""The definition of each method: its views of an image, and how their distances give a score."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hfi.kernels.filters import Lowpass, View

_PREBLUR = Lowpass.parse_spec("gaussian")  # B-HFI's first filter, independent of `lowpass`
_MIN_DISTANCE = 1e-4  # the floor of each distance in a ratio


def _compute_difference(distances: Tensor) -> Tensor:
    """The first view's distance, minus the second's if there is one."""
    return distances[..., 0] - distances[..., 1:].sum(-1)


def compute_log_ratios[Array: (Tensor, NDArray[Any])](distances: Array, floor: float) -> Array:
    """The symmetry ratios, ln d(x) / d(other view): (..., views) -> (..., views - 1).

    The ratio of two small distances is mostly noise, so each distance is first raised to at least
    `floor`.
    """
    distances = distances.clip(floor)
    ratios = distances[..., :1] / distances[..., 1:]
    if isinstance(distances, np.ndarray):
        return np.asarray(np.log(ratios))
    return ratios.log()


def _compute_symmetry_score(distances: Tensor) -> Tensor:
    return compute_log_ratios(distances, floor=_MIN_DISTANCE).amax(-1)


class MethodDefinition(NamedTuple):
    create_views: Callable[[Lowpass], dict[str, View]]
    # (..., views) -> (...), in torch so that it is exported
    combine_distances: Callable[[Tensor], Tensor]
    size: int | None = None  # the default crop size; None is each autoencoder's default


METHODS = {
    "hfi": MethodDefinition(
        lambda lowpass: {"x": View(), "blur": View((lowpass,))}, _compute_difference
    ),
    "b-hfi": MethodDefinition(
        lambda lowpass: {"blur": View((_PREBLUR,)), "blur2": View((_PREBLUR, lowpass))},
        _compute_difference,
    ),
    "aeroblade": MethodDefinition(lambda _: {"x": View()}, _compute_difference),
    "symmetry": MethodDefinition(
        lambda _: {"x": View(), "rot180": View(is_rotated=True), "moved": View(shift=4)},
        _compute_symmetry_score,
        size=128,
    ),
}
