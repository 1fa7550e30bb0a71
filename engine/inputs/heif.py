"""HEIC files. The container defines their orientation; an EXIF tag in them is only informative."""

from typing import Any

from PIL import Image, ImageFile

from hfi.common.errors import ImageError
from hfi.inputs.isobmff import read_orientations

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


def has_heif_signature(header: bytes) -> bool:
    brands = header[8 : int.from_bytes(header[:4])]
    is_avif = b"avif" in brands or b"avis" in brands
    return header[4:8] == b"ftyp" and header[8:12] in _BRANDS and not is_avif


class HeifImage(ImageFile.ImageFile):
    """The frames are the top-level images, and frame 0 is the primary image.

    Not registered with Pillow, since that would change the host program's `Image.open`.
    """

    format = "HEIF"

    def _open(self) -> None:
        try:
            import pillow_heif
        except ModuleNotFoundError:
            raise ImageError(
                "HEIC decoding needs pillow-heif: install hfi-engine's `heic` extra"
            ) from None
        assert self.fp is not None
        self._container = self.fp
        self._orientations = read_orientations(self.fp)
        self._open_heif = pillow_heif.open_heif
        self._select_frame(0)

    def seek(self, frame: int) -> None:
        if not 0 <= frame < self.n_frames:
            raise EOFError(f"frame {frame} is out of range (n_frames={self.n_frames})")
        if frame != self._frame_index:
            self._select_frame(frame)

    def tell(self) -> int:
        return self._frame_index

    def _select_frame(self, index: int) -> None:
        # Reopened for each frame, because a `HeifFile` retains every image that it has decoded.
        heif_file: Any = self._open_heif(self._container)
        images = sorted(heif_file, key=lambda image: not image.info["primary"])
        self._frame_index, self.n_frames, self._pending = index, len(images), images[index]
        self._size, self._mode, info = self._pending.size, self._pending.mode, self._pending.info
        self.info = {name: info[name] for name in ("exif", "xmp") if info.get(name)}
        self.info["original_orientation"] = self._orientations[index]

    def load(self) -> Any:
        if (pending := self._pending) is not None:
            self._pending, data = None, pending.data  # decoding may correct the size
            mode = pending.mode
            decoded = Image.frombytes(mode, pending.size, data, "raw", mode, pending.stride)
            self.im, self._size = decoded.im, decoded.size
        return Image.Image.load(self)
