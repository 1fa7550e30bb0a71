"""Synthetic images, as arrays, encoded bytes, files and tar shards."""

import io
import tarfile

import numpy as np
import torch
from PIL import Image

from hfi.models.probes import create_probe_images


def create_image(side=64, index=0):
    return create_probe_images(side, index + 1)[index].numpy()


def encode_image(image, image_format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def write_images(directory, image_count, side=64, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{i:03}.png" for i in range(image_count)]
    for path, pixels in zip(
        paths, create_probe_images(side, image_count + seed)[seed:].numpy(), strict=True
    ):
        path.write_bytes(encode_image(pixels))
    return paths


def convert_to_unit_tensor(pixels):
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None] / 255


def write_shard(path, members):
    with tarfile.open(
        path, "w:gz" if path.suffix == ".tgz" else "w", format=tarfile.GNU_FORMAT
    ) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path
