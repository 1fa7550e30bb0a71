"""A pair of stages, with the label and hash of their checkpoint."""

from dataclasses import dataclass

from hfi.models import networks
from hfi.models.stage import Stage


@dataclass(frozen=True, eq=False)
class Model:
    """An autoencoder (encoder, decoder) or a distance (features, distance)."""

    label: str
    weights_hash: str  # of the source checkpoint
    stages: tuple[Stage, Stage]

    @property
    def grid(self) -> int:
        """An autoencoder's stride: the side, in pixels, of one cell of its latent."""
        decoder = self.stages[1]
        assert isinstance(decoder, networks.VaeStage)
        return decoder.stride
