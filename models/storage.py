"""Prepared weights in the artifact directory, so that startup needs no diffusers or Hub."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from hfi.common import versions
from hfi.common.artifact_store import ArtifactStore
from hfi.common.extras import report_missing_extras
from hfi.common.log import log
from hfi.models import networks, perceptual, traced  # noqa: F401  (they register their nodes)
from hfi.models.model import Model
from hfi.models.registry import ModelSource
from hfi.models.stage import Stage, compute_digest, deserialize_stage, serialize_stage
from hfi.models.torch_defaults import use_torch_defaults


def load_autoencoder(store: ArtifactStore, source: ModelSource) -> Model:
    def create_model() -> Model:
        # Deferred: it imports diffusers, which takes seconds.
        from hfi.models.autoencoder import prepare_autoencoder

        prepared = prepare_autoencoder(source)
        return Model(source.label, prepared.weights_hash, (prepared.encoder, prepared.decoder))

    key = source.location if source.is_local else source.label
    return _get_or_create_model(store, key, source.label, source.get_version_key(), create_model)


def load_distance(
    store: ArtifactStore,
    name: str,
    load_vgg: Callable[[], dict[str, Tensor]] = perceptual.download_vgg,
) -> Model:
    def create_model() -> Model:
        tensors = load_vgg()
        return Model(name, compute_digest(name, tensors), perceptual.build_distance(name, tensors))

    if name == perceptual.VERDICT_DISTANCE:
        # It is derived, not stored: a directory of any release that served verdicts has `lpips2`.
        features = load_distance(store, "lpips2", load_vgg).stages[0]
        assert isinstance(features, perceptual.Features)
        stages = perceptual.build_discriminant(features)
        return Model(name, compute_digest(" ".join(stage.name for stage in stages), {}), stages)
    return _get_or_create_model(store, f"distance:{name}", name, None, create_model)


def _get_or_create_model(
    store: ArtifactStore,
    key: str,
    label: str,
    version_key: str | None,
    create_model: Callable[[], Model],
) -> Model:
    def find_model(store: ArtifactStore) -> Model | None:
        entry = store.get_entry("models", key)
        if entry is None or version_key not in (None, entry["source"]):
            return None
        if entry["version"] != versions.WEIGHTS:
            return None
        if entry["loader"] != versions.LOADER and Path(key).is_file():
            return None  # only single files are affected, and a deleted one cannot be reloaded
        first_path, second_path = (
            store.find_file(_get_weights_file_name(name), {}) for name in entry["stages"]
        )
        if first_path is None or second_path is None:
            return None
        return Model(label, entry["weights"], (read_stage(first_path), read_stage(second_path)))

    if model := find_model(store):
        return model
    # A new directory is not created, even for its lock, until there are weights to store.
    is_new = store.is_empty()
    with nullcontext() if is_new else store.writable_store.lock_for_writing(label):
        # Another process may have stored it while this one waited for the lock.
        if not is_new and (model := find_model(store.writable_store)):
            return model
        log.info("%s: fetching and preparing the weights", label)
        with report_missing_extras(), use_torch_defaults():
            model = create_model()
        first_path, second_path = (
            store.writable_store.get_or_create_file(
                _get_weights_file_name(stage.name), {}, partial(_write_stage, stage)
            )
            for stage in model.stages
        )
        entry = {
            "source": version_key,
            "weights": model.weights_hash,
            "stages": [stage.name for stage in model.stages],
            "version": versions.WEIGHTS,
            "loader": versions.LOADER,
        }
        store.writable_store.set_entry("models", key, entry)
        return Model(label, model.weights_hash, (read_stage(first_path), read_stage(second_path)))


def _get_weights_file_name(stage_name: str) -> str:
    return f"weights/{stage_name}.safetensors"


def _write_stage(stage: Stage, path: Path) -> None:
    structure, tensors = serialize_stage(stage)
    # `save_file` would leave the file readable by its owner alone.
    path.write_bytes(save(tensors, {"structure": structure}))


def read_stage(path: Path) -> Stage:
    with safe_open(path, "pt") as file:
        names: list[str] = file.keys()
        stage = deserialize_stage(
            file.metadata()["structure"], {n: file.get_tensor(n) for n in names}
        )
    vars(stage).update(file=path, name=path.stem)  # setting `name` avoids hashing it again
    return stage
