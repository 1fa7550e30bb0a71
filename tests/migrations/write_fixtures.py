"""Write one release's fixtures with the `hfi` package on the import path. See data/README.md.

Usage: python write_fixtures.py VERSION SUFFIX...
"""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image
from safetensors.torch import save_file

from hfi.apps import cli

DATA_DIRECTORY = Path(__file__).resolve().parent / "data"
WORKING_DIRECTORY = Path("/hfi-fixtures")  # manifests and result rows store this path
OPTIONS = ["--ae", str(WORKING_DIRECTORY / "checkpoint"), "--artifacts", "artifacts"]
OPTIONS += ["--size", "64", "--device", "cpu"]
# Output channels by torchvision's layer index. `lpips2` reads only layers 2 and 7, so the others
# can be narrower than VGG16's.
VGG_CHANNELS = {0: 16, 2: 64, 5: 16, 7: 128} | dict.fromkeys(
    (10, 12, 14, 17, 19, 21, 24, 26, 28), 1
)


def write_images(directory):
    directory.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for index in range(4):
        coarse = Image.fromarray(generator.integers(0, 256, (50, 50), np.uint8))
        gray = np.array(coarse.resize((200, 200), Image.Resampling.BICUBIC))
        image = Image.fromarray(gray // 16)
        image.putpalette(np.sort(generator.integers(0, 256, (16, 3), np.uint8), 0).tobytes())
        image.save(directory / f"{index:03}.png", optimize=True)


@torch.no_grad()
def write_checkpoint(directory):
    torch.manual_seed(0)
    model = AutoencoderKL(
        block_out_channels=[8] * 4,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        norm_num_groups=2,
    )
    for module in model.modules():
        if isinstance(module, torch.nn.GroupNorm):  # identity parameters would hide a swapped field
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.2)
    model.save_pretrained(directory)


def export_artifacts():
    """Run `hfi-export` with seeded tensors as VGG16's and as LPIPS's linear weights."""
    generator, vgg, input_channels = np.random.default_rng(0), {}, 3
    for index, channels in VGG_CHANNELS.items():
        shape = channels, input_channels, 3, 3
        weight = generator.normal(0, (2 / 9 / input_channels) ** 0.5, shape)
        vgg[f"features.{index}.weight"] = torch.tensor(weight).float()
        vgg[f"features.{index}.bias"] = torch.tensor(generator.normal(0, 0.1, channels)).float()
        input_channels = channels
    save_file(vgg, "vgg.safetensors")
    linear = {"lin1.model.1.weight": torch.tensor(generator.random((1, 128, 1, 1))).float()}
    with (
        mock.patch("huggingface_hub.hf_hub_download", return_value="vgg.safetensors"),
        mock.patch("torch.load", return_value=linear),
    ):
        assert cli.export([*OPTIONS, "--precision", "fp32"]) == 0


def write_outputs(suffixes):
    commands = [
        ["calibrate", "images", "--fpr", "0.25", "-o", "calibration.json"],
        ["score", "images/000.png", "-o", "verdicts.csv"],
    ]
    for suffix in suffixes:
        output = ["-o", f"scores.{suffix}"]
        commands.append(["score", "images/001.png", "images/003.png", "--no-verdict", *output])
    for command in commands:
        assert cli.main([*command, *OPTIONS]) == 0


def link_duplicates(directory):
    """Replace each file that an earlier release wrote identically with a link to that file."""
    for path in [path for path in directory.rglob("*") if path.is_file()]:
        for other in sorted(DATA_DIRECTORY.glob(f"*/{path.relative_to(directory)}")):
            if other != path and other.read_bytes() == path.read_bytes():
                path.unlink()
                path.symlink_to(other.resolve().relative_to(path.parent, walk_up=True))
                break


def write_release(version, suffixes):
    for name, write_input in (("images", write_images), ("checkpoint", write_checkpoint)):
        if not (DATA_DIRECTORY / name).exists():
            write_input(DATA_DIRECTORY / name)
    WORKING_DIRECTORY.mkdir()
    try:
        os.chdir(WORKING_DIRECTORY)
        for name in ("images", "checkpoint"):
            shutil.copytree(DATA_DIRECTORY / name, name)
        export_artifacts()
        write_outputs(suffixes)
        inputs = shutil.ignore_patterns("images", "checkpoint", "vgg.safetensors", ".lock")
        shutil.copytree(WORKING_DIRECTORY, DATA_DIRECTORY / version, ignore=inputs)
    finally:
        shutil.rmtree(WORKING_DIRECTORY)
    link_duplicates(DATA_DIRECTORY / version)


if __name__ == "__main__":
    write_release(sys.argv[1], sys.argv[2:])
