"""Inverts a rotation or reflection that the EXIF orientation tag records."""

import numpy as np

from hfi.detection.hypotheses.frame import Frame, Transform

# EXIF orientation -> the transform from stored to displayed pixels.
_ORIENTATION_TRANSFORMS: dict[int, Transform] = {
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x, -1),
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: np.rot90,
}


def apply_exif_orientation(frame: Frame, orientation: int) -> Frame | None:
    if orientation not in _ORIENTATION_TRANSFORMS:
        return None
    return frame.apply_transform(_ORIENTATION_TRANSFORMS[orientation], "turning it upright")
