"""The combinations of method, distance and low-pass filter that one evaluation compares."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from hfi.common.errors import require_one_of
from hfi.config import Config
from hfi.kernels.filters import Lowpass
from hfi.methods import METHODS
from hfi.models.perceptual import DISTANCES


class Variant(NamedTuple):
    """`distance` and `lowpass` are None where the method does not use them."""

    label: str  # the method, and the options that have several values in this evaluation
    method: str
    distance: str | None = None
    lowpass: str | None = None

    def get_engine_options(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "distance": self.distance or Config.distance,
            "lowpass": self.lowpass or Config.lowpass,
        }


LATENT_TRACER = Variant("latent-tracer", "latent-tracer")


def list_variants(
    methods: Sequence[str], distances: Sequence[str], lowpasses: Sequence[str]
) -> list[Variant]:
    """Return each distinct combination: a method that has no filter is not repeated for each."""
    for distance in distances:
        require_one_of("distance", distance, DISTANCES)
    filters = list(dict.fromkeys(map(Lowpass.parse_spec, lowpasses)))
    variants = []
    for method, distance, lowpass in product(methods, distances, filters):
        require_one_of("method", method, [*METHODS, LATENT_TRACER.method])
        if method == LATENT_TRACER.method:
            variants.append(LATENT_TRACER)
            continue
        uses_lowpass = any(view.filters for view in METHODS[method].create_views(lowpass).values())
        label = method
        if len(set(distances)) > 1:
            label += f" {distance}"
        if uses_lowpass and len(filters) > 1:
            label += f" {lowpass}"
        variants.append(Variant(label, method, distance, str(lowpass) if uses_lowpass else None))
    return list(dict.fromkeys(variants))
