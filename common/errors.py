"""Exception types for errors that the user can correct. Every layer raises them."""

from collections.abc import Collection


class HfiError(Exception):
    """The base class of this package's exceptions."""


class ModelError(HfiError):
    """Weights cannot be downloaded, or are not those of an image autoencoder."""


class ArtifactError(HfiError):
    """An exported file is damaged, stale or cannot be created."""


class BackendError(HfiError):
    """A backend cannot start, or fails the self-check on this machine."""


class ImageError(HfiError, ValueError):
    """An item cannot be scored.

    Attributes:
        cause: The message without the index.
        index: The item's index in the batch, or None outside a batch.
    """

    def __init__(self, cause: str, index: int | None = None) -> None:
        super().__init__(cause if index is None else f"item {index}: {cause}")
        self.cause = cause
        self.index = index


class ImageTooLargeError(ImageError):
    """An item exceeds a limit on its pixel count or its size in bytes."""


def require_one_of(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}; got {value!r}")


def is_out_of_memory(error: BaseException) -> bool:
    """torch, ONNX Runtime and the image codecs each use a different out-of-memory message."""
    patterns = ("out of memory", "allocate memory", "memory allocation", "bad_alloc", "malloc")
    return isinstance(error, MemoryError) or any(
        pattern in str(error).lower() for pattern in patterns
    )
