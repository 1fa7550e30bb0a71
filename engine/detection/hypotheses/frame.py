"""A transformed view of an image, its tiles, and the hypothesis that they test."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from hfi.detection.repeat_filter import RepeatFilter
from hfi.detection.resampling import resample_box
from hfi.detection.tiles import (
    Box,
    GrayImage,
    Pixels,
    TextureMap,
    Tiling,
    compute_gray_image,
    is_printed_text,
    is_smooth,
)

Transform = Callable[[NDArray[Any]], NDArray[Any]]  # crops, flips or rotates the first two axes
_MAX_CANDIDATE_TILES = 32  # per hypothesis


class Tile(NamedTuple):
    box: Box  # in the stored image's coordinates
    pixels: Pixels  # (side, side, 3), at the hypothesized original size and orientation. Shared


@dataclass(frozen=True, eq=False)
class Frame:
    """The stored pixels, cropped, flipped or rotated. Every array is a view, so none is copied."""

    pixels: Pixels
    gray: GrayImage
    xs: NDArray[np.int64]  # (H, W): each pixel's column in the stored image
    ys: NDArray[np.int64]
    transform_descriptions: tuple[str, ...] = ()  # for `Row.reason`
    # Weak, since a selection refers to its frame: a cycle would retain the pixels after use.
    _selections: WeakValueDictionary[object, "_TileSelection"] = field(
        default_factory=WeakValueDictionary, init=False, repr=False
    )

    @classmethod
    def from_pixels(cls, pixels: Pixels, left: int = 0, top: int = 0) -> "Frame":
        height, width = pixels.shape[:2]
        xs = np.broadcast_to(np.arange(left, left + width), (height, width))
        ys = np.broadcast_to(np.arange(top, top + height)[:, None], (height, width))
        return cls(pixels, compute_gray_image(pixels), xs, ys)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @cached_property
    def texture(self) -> TextureMap:
        return TextureMap(self.gray)

    def apply_transform(self, transform: Transform, *descriptions: str) -> "Frame":
        pixels, gray = transform(self.pixels), transform(self.gray)
        return Frame(
            pixels,
            gray,
            transform(self.xs),
            transform(self.ys),
            (*self.transform_descriptions, *descriptions),
        )

    def get_source_box(self, box: Iterable[float]) -> Box:
        left, top, right, bottom = map(round, box)
        xs = self.xs.item(top, left), self.xs.item(bottom - 1, right - 1)
        ys = self.ys.item(top, left), self.ys.item(bottom - 1, right - 1)
        return min(xs), min(ys), max(xs) + 1, max(ys) + 1

    def select_tiles(self, size: tuple[int, int], tiling: Tiling) -> Iterator[Tile]:
        """Return the testable tiles of the frame resampled to `size`, the most detailed first.

        Iterators with equal arguments, such as those of two autoencoders, share their tiles.
        """
        key = size, tiling
        if (selection := self._selections.get(key)) is None:
            selection = self._selections[key] = _TileSelection(self, size, tiling)
        return iter(selection)


class _TileSelection:
    """Ranks the candidates eagerly, and resamples and filters each once, lazily. Thread-safe.

    Resampling hides uniform color, so flatness is measured on the stored pixels. Smoothness is
    measured at the smaller size.
    """

    def __init__(self, frame: Frame, size: tuple[int, int], tiling: Tiling) -> None:
        self._frame, self._side = frame, tiling.side
        width, height = frame.size
        self._scale, self._is_downscaled = max(width / size[0], height / size[1]), size[0] < width
        boxes = tiling.compute_boxes(size, frame.size)
        texture = frame.texture.classify_tiles(boxes)
        is_rejected = (
            texture.is_flat if self._is_downscaled else texture.is_flat | texture.is_smooth
        )
        order = (-texture.detail).argsort(kind="stable")
        self._candidate_boxes = deque(
            boxes[order[~is_rejected[order]][:_MAX_CANDIDATE_TILES]].tolist()
        )
        self._repeat_filter = RepeatFilter(tiling)
        self._tiles: list[Tile] = []
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Tile]:
        for index in count():
            with self._lock:
                while index == len(self._tiles):
                    if not self._candidate_boxes:
                        return
                    if tile := self._create_testable_tile(self._candidate_boxes.popleft()):
                        self._tiles.append(tile)
            yield self._tiles[index]

    def _create_testable_tile(self, box: Sequence[float]) -> Tile | None:
        frame = self._frame
        source_box = frame.get_source_box(box)
        left, top, right, bottom = map(round, box)
        if is_printed_text(frame.gray[top:bottom, left:right]):
            return None
        pixels = resample_box(frame.pixels, box, self._side, self._scale)
        gray = compute_gray_image(pixels)
        if self._is_downscaled and is_smooth(gray):
            return None
        return (
            Tile(source_box, pixels) if self._repeat_filter.accept_tile(source_box, gray) else None
        )


def compile_tile_kernels() -> None:
    """Run each kernel that selects tiles, so that the first image does not wait for a compiler."""
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    next(Frame.from_pixels(noise).select_tiles((192, 192), Tiling(8)))


class Priority(IntEnum):
    """The order in which hypotheses are tested: the likelier ones can make the rest unnecessary."""

    STORED_SIZE = auto()
    COMMON_SIZE = auto()
    RARE_SIZE = auto()


@dataclass(eq=False)
class Hypothesis:
    """That one autoencoder decoded the image, and that specific transforms followed."""

    autoencoder_index: int  # in the ensemble
    transform_descriptions: tuple[str, ...]  # of the inverse transforms
    tiles: Iterable[Tile]
    min_effect_size: float  # the smallest |mean log ratio| expected if the hypothesis is true
    frame: Frame | None  # None if only the tiles were retained
    size: tuple[int, int]  # the hypothesized original size
    priority: Priority = Priority.STORED_SIZE
    weight: float = 1.0  # its relative share of the false positive rate
