"""The distance and the symmetry score in each 8x8 px cell of an image."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from hfi.common.errors import ImageError
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.tiles import Tiling
from hfi.inputs.decoded_image import GRID_SIZE, DecodedImage
from hfi.kernels.filters import View
from hfi.kernels.ops import Ops
from hfi.methods import compute_log_ratios
from hfi.models.model import Model
from hfi.models.perceptual import Lpips
from hfi.runtime.pipeline import Job, Pipeline
from hfi.runtime.procedures import Request, send_request
from hfi.runtime.scheduler import Scheduler

Map = NDArray[np.float32]
_BLUR_SIGMA_CELLS = 2.5  # a single cell's distance is mostly noise
_MIN_DISTANCE = 1e-3
_TEXTURE_RADIUS_PIXELS = 24  # of the window in which a cell's texture is classified


def compute_heatmaps(
    scheduler: Scheduler,
    job: Job,
    lpips: Model,
    frame: Frame,
    size: tuple[int, int],
    stored_size: tuple[int, int],
) -> tuple[Map, Map]:
    """Return the error and heat maps of `frame` resized to `size`, in cells of the stored image.

    Heat is the local symmetry score. It is 0 outside `frame` and in flat or smooth regions.
    """
    tiling = Tiling(job.autoencoders[0].grid)
    job = job._replace(views=(View(), View(is_rotated=True), View(shift=tiling.shift)))
    pixels = np.array(Image.fromarray(frame.pixels).resize(size, Image.Resampling.LANCZOS))
    maps = _compute_distance_maps(
        scheduler, job, lpips, DecodedImage(torch.from_numpy(pixels), 0, 0, *size)
    )
    if not np.isfinite(maps).all():
        raise ImageError("a heatmap is not finite: a network overflowed; use precision fp32")
    heat = compute_log_ratios(np.moveaxis(_blur_maps(maps), 0, -1), floor=_MIN_DISTANCE).max(-1)

    # Sample every fourth pixel of the frame, and scatter its values to the stored image's cells.
    (width, height) = frame.size
    stored_maps = np.zeros((2, *(-(-s // GRID_SIZE) for s in stored_size[::-1])))
    y, x = np.meshgrid(np.r_[0:height:4, height - 1], np.r_[0:width:4, width - 1], indexing="ij")
    row, column = y * size[1] // height // GRID_SIZE, x * size[0] // width // GRID_SIZE
    centers = np.stack([x, y, x, y], -1).reshape(-1, 4)
    texture = frame.texture.classify_tiles(
        centers + _TEXTURE_RADIUS_PIXELS * np.array([-1.0, -1, 1, 1])
    )
    is_unusable = texture.is_flat if size[0] < width else texture.is_flat | texture.is_smooth
    values = maps[0, row, column], np.where(is_unusable.reshape(x.shape), 0, heat[row, column])
    stored_maps[:, frame.ys[y, x] // GRID_SIZE, frame.xs[y, x] // GRID_SIZE] = values
    return stored_maps[0].astype(np.float32), stored_maps[1].astype(np.float32)


def _blur_maps(maps: Map) -> Map:
    radius = round(3 * _BLUR_SIGMA_CELLS)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / _BLUR_SIGMA_CELLS) ** 2)
    for axis in (1, 2):
        padding = [(radius, radius) if i == axis else (0, 0) for i in range(3)]
        padded = np.pad(maps, padding, "symmetric")
        maps = np.apply_along_axis(np.convolve, axis, padded, kernel / kernel.sum(), "valid")
    return maps


@dataclass(frozen=True)
class _TileMapFunction:
    """Equal instances share a runner. `lpips` runs on the reference operations, without a graph."""

    lpips: Model

    def __call__(self, pipeline: Pipeline, pixels: Tensor) -> Tensor:
        """Return (crops, views, rows, columns): the distance in each cell of each crop."""
        job, ops, batch_maps = pipeline.job, Ops(pixels.device), []
        features, head = (stage.pack_weights(ops) for stage in self.lpips.stages)
        assert isinstance(head, Lpips)
        for x in pipeline.compute_views(pixels).split(pipeline.max_batch_size):
            y = next(pipeline.reconstruct_images(x))
            (distance_map,) = head.compute_maps(ops, *features(ops, x), *features(ops, y))
            batch_maps.append(distance_map.where(y.isfinite().all(), torch.nan))
        cells = F.adaptive_avg_pool2d(torch.cat(batch_maps), job.size // GRID_SIZE)
        view_maps = cells.unflatten(0, (len(job.views), -1))
        unrotated = [
            view_map.flip(1, 2) if view.is_rotated else view_map
            for view_map, view in zip(view_maps, job.views, strict=True)
        ]
        return torch.stack(unrotated, 1)


def _compute_distance_maps(
    scheduler: Scheduler, job: Job, lpips: Model, image: DecodedImage
) -> Map:
    """Return (views, rows, columns): each view's distance in each cell of `image`."""
    tile_cell_count = job.size // GRID_SIZE

    def list_tile_starts(length: int) -> list[int]:
        """The last tile overlaps the previous one, and stays aligned with the latent grid."""
        step = max(job.autoencoders[0].grid // GRID_SIZE, 1)
        return [
            *range(0, length - tile_cell_count, tile_cell_count),
            -(-(length - tile_cell_count) // step) * step,
        ]

    row_count, column_count = -(-image.height // GRID_SIZE), -(-image.width // GRID_SIZE)
    maps = np.empty(
        (len(job.views), row_count + tile_cell_count, column_count + tile_cell_count), np.float32
    )
    for y in list_tile_starts(row_count):  # one task each, so that other callers are not delayed
        crops = [
            image.crop_square(x * GRID_SIZE, y * GRID_SIZE, job.side)
            for x in list_tile_starts(column_count)
        ]
        tiles = scheduler.run_procedure(send_request(Request(job, crops, _TileMapFunction(lpips))))
        for x, tile in zip(list_tile_starts(column_count), tiles, strict=True):
            maps[:, y : y + tile_cell_count, x : x + tile_cell_count] = tile
    return maps[:, :row_count, :column_count]
