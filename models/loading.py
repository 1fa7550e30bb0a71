"""Loads an autoencoder's weights into a diffusers model, without running a checkpoint's code."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from hfi.common.errors import ModelError
from hfi.models.hub import download_file
from hfi.models.registry import ModelSource
from hfi.models.single_file import infer_config, read_autoencoder_tensors
from hfi.models.torch_defaults import use_torch_defaults
from hfi.models.traced import get_model_class

_SUBFOLDERS = ("", "vae", "movq", "vqvae")
_WEIGHT_FILE_NAMES = [
    f"diffusion_pytorch_model.{suffix}"
    for suffix in ("safetensors", "safetensors.index.json", "bin", "bin.index.json")
]
_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
# Stored with an autoencoder's weights but not part of it: training state, a pipeline's other
# networks, and latent statistics, which cancel between encoding and decoding.
_IGNORED_KEY_PREFIXES = ("loss.", "model_ema.", "model.diffusion_model.", "bn.")


def load_diffusers_model(source: ModelSource) -> Any:
    path = Path(source.location)
    if source.is_local and not path.exists():
        raise ModelError(f"{path} does not exist")
    with use_torch_defaults():
        if not source.is_local:
            model = _load_directory(_download_model(source))
        elif path.is_file():
            model = _load_single_file(path)
        else:
            directory = _find_model_directory(source)
            model = _load_directory(directory, _find_only_variant(directory))
    return model.eval().requires_grad_(False)


def _download_model(source: ModelSource) -> Path:
    """The cache directory with the configuration and the weights.

    diffusers would download them too, but it reports any failure as a missing `.bin` file.
    """
    config_name, config_path = download_file(
        source.location, _get_config_names(source), source.revision
    )
    subfolder = PurePosixPath(config_name).parent
    # The cache's layout is snapshots/COMMIT/FILE. A branch could move between two requests.
    commit = config_path.parents[len(subfolder.parts)].name

    def download_first_of(*names: str) -> Path:
        return download_file(source.location, [str(subfolder / name) for name in names], commit)[1]

    weights_path = download_first_of(*_WEIGHT_FILE_NAMES)
    if weights_path.suffix == ".json":
        for shard in sorted(set(json.loads(weights_path.read_bytes())["weight_map"].values())):
            download_first_of(shard)
    return config_path.parent


def _get_config_names(source: ModelSource) -> list[str]:
    subfolders = _SUBFOLDERS if source.subfolder is None else (source.subfolder,)
    return [str(PurePosixPath(subfolder, "config.json")) for subfolder in subfolders]


def _find_model_directory(source: ModelSource) -> Path:
    names = _get_config_names(source)
    for name in names:
        if (config_path := Path(source.location, name)).is_file():
            return config_path.parent
    raise ModelError(f"{source.location} has no {' or '.join(names)}")


def _load_directory(directory: Path, variant: str | None = None) -> Any:
    config = json.loads((directory / "config.json").read_bytes())
    try:
        model, loading_info = get_model_class(str(config.get("_class_name"))).from_pretrained(
            directory, variant=variant, low_cpu_mem_usage=False, output_loading_info=True
        )
    except Exception:
        # Only after a failure: a partial clone keeps pointers for the files that are not used.
        for path in sorted(directory.glob("diffusion_pytorch_model*"), reverse=True):
            _reject_lfs_pointer(path)
        raise
    _validate_keys(loading_info["missing_keys"], loading_info["unexpected_keys"])
    return model


def _find_only_variant(directory: Path) -> str | None:
    """A directory may hold only `diffusion_pytorch_model.fp16.safetensors`, or another variant."""
    names = [path.name.split(".") for path in sorted(directory.glob("diffusion_pytorch_model*"))]
    variants = [name[1] for name in names if len(name) == 3]
    return variants[0] if variants and len(variants) == len(names) else None


def _reject_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
            raise ModelError(
                f"{path.name} is a Git LFS pointer, not the weights: "
                "install git-lfs and run `git lfs pull` in its repository"
            )


def _load_single_file(path: Path) -> Any:
    _reject_lfs_pointer(path)
    tensors = read_autoencoder_tensors(path)
    config_path = path.with_name("config.json")
    has_config = path.name.startswith("diffusion_pytorch_model") and config_path.exists()
    config = json.loads(config_path.read_bytes()) if has_config else infer_config(tensors)
    model = get_model_class(config["_class_name"]).from_config(config)
    loading_info = model.load_state_dict(tensors, strict=False)
    _validate_keys(loading_info.missing_keys, loading_info.unexpected_keys)
    return model


def _validate_keys(missing_keys: list[str], unexpected_keys: list[str]) -> None:
    unexpected_keys = [key for key in unexpected_keys if not key.startswith(_IGNORED_KEY_PREFIXES)]
    if unexpected_keys:
        raise ModelError(
            f"{len(unexpected_keys)} weights, such as {min(unexpected_keys)}, are not in the "
            "architecture: pass the model's diffusers directory, with the matching config.json"
        )
    if missing_keys:
        raise ModelError(
            f"the checkpoint lacks {len(missing_keys)} weights, such as {min(missing_keys)}"
        )
