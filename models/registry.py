"""The registry of named autoencoders, and the resolution of Hub ids and paths."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hfi.models import architectures

DEFAULT_ENSEMBLE = ("sd2", "sdxl")

# The sizes at which each family's generators are commonly run, as (shorter, longer) sides.
Sizes = tuple[tuple[int, int], ...]
_SD_SIZES = (
    *((512, longer) for longer in range(512, 1025, 64)),
    *((768, longer) for longer in range(768, 1537, 64)),
    *((384, 768), (1024, 1024), (1024, 1536), (1280, 1280), (1408, 1408), (1536, 1536)),
)
_MEGAPIXEL_SIZES = (
    *((1024, 1024), (960, 1024), (960, 1088), (896, 1088), (896, 1152), (832, 1152), (832, 1216)),
    *((832, 1280), (768, 1024), (768, 1152), (768, 1280), (768, 1344), (720, 1280), (704, 1344)),
    *((704, 1408), (704, 1472), (640, 1536), (640, 1600), (1024, 1536)),
)
_DEFAULT_SIZES = (*_MEGAPIXEL_SIZES, (512, 512), (512, 768), (768, 768))
# The presets in each model's README, and the default of its diffusers pipeline.
_QWEN_IMAGE_SIZES = ((1328, 1328), (1104, 1472), (1056, 1584), (928, 1664), (1024, 1024))
_QWEN_IMAGE_21_SIZES = ((2048, 2048), (1792, 2400), (1696, 2528), (1536, 2752), (1024, 1024))
# `SUPPORTED_SIZES` in Wan's repositories.
_WAN_SIZES = ((480, 832), (720, 1280), (1024, 1024))
_WAN_22_SIZES = ((704, 1280),)
# `ASPECT_RATIO_1024_BIN` in diffusers' SanaPipeline, and the squares of the 2K and 4K models.
_SANA_SIZES = (
    *((1024, 1024), (960, 1024), (960, 1088), (896, 1088), (896, 1152), (832, 1152), (832, 1216)),
    *((768, 1280), (768, 1344), (704, 1344), (704, 1408), (704, 1472), (640, 1536), (640, 1600)),
    *((576, 1664), (576, 1728), (576, 1792), (512, 1856), (512, 2048), (2048, 2048), (4096, 4096)),
)


@dataclass(frozen=True)
class ModelSource:
    """The location of an autoencoder's weights: a Hub repository, a directory or a single file."""

    label: str
    location: str
    revision: str | None = None
    subfolder: str | None = None  # None: search the usual subfolders
    size: int = 512
    is_gated: bool = False
    generated_sizes: Sizes = _DEFAULT_SIZES
    # The standard deviation of one tile's log ratio on real images. Where it is not
    # measured, three times the usual value is assumed until the image's tiles give an estimate.
    log_ratio_std: float = 0.1
    architecture: architectures.Architecture = field(default_factory=dict, compare=False)

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_absolute()

    def get_version_key(self) -> str | None:
        """Return a key that changes when the weights may have. None if local ones are missing."""
        if not self.is_local:
            return f"{self.location}@{self.revision or 'main'}"
        root = Path(self.location)
        paths = sorted([*root.glob("*.*"), *root.glob("*/*.*")])
        model_files = [p for p in paths if p.suffix in (".safetensors", ".bin", ".json")]
        stats = [p.stat() for p in ([root] if root.is_file() else model_files)]
        return " ".join(f"{s.st_size}:{s.st_mtime_ns}" for s in stats) or None


# fmt: off
REGISTRY = {source.label: source for source in (
    ModelSource("sd1", "stable-diffusion-v1-5/stable-diffusion-v1-5",
           "451f4fe16113bff5a5d2269ed5ad43b0592e9a14", "vae", architecture=architectures.SD,
           generated_sizes=_SD_SIZES),
    ModelSource("sd2", "stabilityai/sd-vae-ft-mse",
           "31f26fdeee1355a5c34592e401dd41e45d25a493", "", architecture=architectures.SD,
           generated_sizes=_SD_SIZES, log_ratio_std=0.035),
    ModelSource("kandinsky", "kandinsky-community/kandinsky-2-1",
           "04b366659663bf60deacb96fd3e38f1cb39a3be4", "movq", architecture=architectures.MOVQ,
           generated_sizes=_SD_SIZES),
    ModelSource("minisd", "lambdalabs/miniSD-diffusers",
           "26ed8a9bfbf76f46a6cf60517dde321f900c44ce", "vae", size=256,
           architecture=architectures.SD, generated_sizes=((256, 256),)),
    ModelSource("sdxl", "stabilityai/sdxl-vae",
           "6f5909a7e596173e25d4e97b07fd19cdf9611c76", "", architecture=architectures.SD,
           generated_sizes=_MEGAPIXEL_SIZES, log_ratio_std=0.035),
    ModelSource("flux", "lodestones/Chroma1-HD",
           "0e0c60ece1e82b17cb7f77342d765ba5024c40c0", "vae", architecture=architectures.FLUX),
    ModelSource("flux2", "black-forest-labs/FLUX.2-klein-4B",
           "e7b7dc27f91deacad38e78976d1f2b499d76a294", "vae", architecture=architectures.FLUX2),
    ModelSource("sd3", "stabilityai/stable-diffusion-3.5-medium",
           "b940f670f0eda2d07fbb75229e779da1ad11eb80", "vae", is_gated=True,
           architecture=architectures.FLUX),
    ModelSource("qwen", "Qwen/Qwen-Image",
           "75e0b4be04f60ec59a75f475837eced720f823b6", "vae",
           architecture=architectures.QWEN_IMAGE, generated_sizes=_QWEN_IMAGE_SIZES),
    ModelSource("qwen21", "Qwen/Qwen-Image-2.1",
           "790c92633540aa0cb11d9abf19eb46d861714758", "vae",
           architecture=architectures.QWEN_IMAGE_21, generated_sizes=_QWEN_IMAGE_21_SIZES),
    ModelSource("wan", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
           "0fad780a534b6463e45facd96134c9f345acfa5b", "vae", architecture=architectures.WAN,
           generated_sizes=_WAN_SIZES),
    ModelSource("wan22", "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
           "b8fff7315c768468a5333511427288870b2e9635", "vae", architecture=architectures.WAN_22,
           generated_sizes=_WAN_22_SIZES),
    ModelSource("sana", "mit-han-lab/dc-ae-f32c32-sana-1.1-diffusers",
           "6f7b3f3b289a439a11ef4fb1034989fd4b9a4766", "", architecture=architectures.SANA,
           generated_sizes=_SANA_SIZES),
    ModelSource("sana10", "mit-han-lab/dc-ae-f32c32-sana-1.0-diffusers",
           "ca69e17e97609e64ce055115a6515215109b1f50", "", architecture=architectures.SANA,
           generated_sizes=_SANA_SIZES),
    ModelSource("taesd", "madebyollin/taesd",
           "614f76814bbe30edbe2e627ace1c2234c81a2c0e", "", architecture=architectures.TAESD,
           generated_sizes=_SD_SIZES),
    ModelSource("taesdxl", "madebyollin/taesdxl",
           "b20258aaef75ef61e659c1e0f14f251cf0ad153e", "", architecture=architectures.TAESD,
           generated_sizes=_MEGAPIXEL_SIZES),
    ModelSource("taesd3", "madebyollin/taesd3",
           "d58dcaccd2b36fcb7a6b9e93c1cc507acab5a778", "", architecture=architectures.TAESD3),
    ModelSource("taef1", "madebyollin/taef1",
           "b1b2d00e9e440cfbf3dedb34266864da86016ceb", "", architecture=architectures.TAESD3),
)}
# fmt: on
# An ensemble's members never change: its score and p-value depend on each of them.
NAMED_ENSEMBLES = {
    "paper": ("sd1", "sd2", "kandinsky", "minisd"),
    "all": ("sd1", "sd2", "kandinsky", "minisd", "sdxl", "flux", "flux2"),
    "modern": (
        *("qwen", "qwen21", "wan", "wan22", "sana", "sana10"),
        *("taesd", "taesdxl", "taesd3", "taef1"),
    ),
}

ModelReference = str | os.PathLike[str]
_FILE_SUFFIXES = (".safetensors", ".sft", ".pt", ".pth", ".ckpt", ".bin")
_HUB_ID_PATTERN = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")


def resolve_sources(ae: ModelReference | Iterable[ModelReference]) -> tuple[ModelSource, ...]:
    """Resolve names, ensembles, Hub ids (`org/name[@revision]`) and paths to unique sources."""
    references = [ae] if isinstance(ae, str | os.PathLike) else list(ae)
    requested = [os.fspath(reference) for reference in references]
    names = [name for entry in requested for name in NAMED_ENSEMBLES.get(entry, (entry,))]
    if not names:
        raise ValueError("ae is empty; expected at least one autoencoder")
    return tuple(_resolve_source(name) for name in dict.fromkeys(names))


def _resolve_source(name: str) -> ModelSource:
    if name in REGISTRY:
        return REGISTRY[name]
    path = Path(name).expanduser()
    if name and (path.exists() or path.is_absolute()):
        return ModelSource(name, str(path.resolve()))
    if (hub_match := _HUB_ID_PATTERN.fullmatch(name)) and path.suffix not in _FILE_SUFFIXES:
        return ModelSource(name, hub_match[1], hub_match[2])
    choices = ", ".join([*REGISTRY, *NAMED_ENSEMBLES])
    raise ValueError(
        f"unknown autoencoder {name!r}: expected one of {choices}, a Hub id or an existing path"
    )


def could_be_autoencoder(name: str) -> bool:
    """Whether a command-line argument can also be parsed as an autoencoder reference."""
    path = Path(name).expanduser()
    if path.is_dir():
        return any(path.glob("config.json")) or any(path.glob("*/diffusion_pytorch_model*"))
    if name in REGISTRY or name in NAMED_ENSEMBLES or path.suffix in _FILE_SUFFIXES:
        return True
    if path.is_file():
        return is_safetensors(path)
    return bool(_HUB_ID_PATTERN.fullmatch(name)) and not path.parent.is_dir()


def is_safetensors(path: Path) -> bool:
    """Detect the format by content: an 8-byte length, followed by JSON."""
    with path.open("rb") as file:
        header = file.read(9)
    return header[4:] == b"\0\0\0\0{"
