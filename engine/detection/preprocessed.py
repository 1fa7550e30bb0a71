"""The output of preprocessing, which is queued for inference."""

import threading
from dataclasses import dataclass, field

from hfi.detection.verdict import ImageTestState
from hfi.inputs.decoded_image import DecodedImage
from hfi.inputs.reader import FrameScan


@dataclass(eq=False)
class PreprocessedImage:
    """An image that is ready for inference, or the error that prevents scoring it."""

    error: str | None = None
    image: DecodedImage | None = None  # the first frame
    # By frame index. Empty without a verdict.
    test_states: dict[int, ImageTestState] = field(default_factory=dict)
    frame_scan: FrameScan = field(default_factory=FrameScan)
    detector: object = None  # the tiles are specific to it
    _claim: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def claim_for_scoring(self, detector: object) -> None:
        """Scoring consumes the tiles, so only one call succeeds."""
        if detector is not self.detector or not self._claim.acquire(blocking=False):
            raise ValueError(
                "a preprocessed image can be scored once, by the engine that created it; "
                "got one that was already scored or is from another engine"
            )

    @property
    def test_state(self) -> ImageTestState | None:
        """The test state of the first frame."""
        return self.test_states.get(0)
