"""Compiled kernels on disk, outside the package and keyed by the source of all kernels.

Numba's own cache writes into the package, and misses an edit to a kernel that another one calls.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from platformdirs import user_cache_path

from hfi.common.files import write_atomically


@cache
def get_cache_directory() -> Path:
    package_directory = Path(__file__).parent
    sources = [
        *sorted(package_directory.glob("*.py")),
        *sorted(package_directory.parent.glob("*.py")),
    ]
    hasher = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("hfi-engine")
    return Path(root, "kernels", f"{hasher.hexdigest()[:16]}-numba{numba.__version__}")


class KernelCache(NullCache):
    """One function's machine code. A corrupt or unwritable file causes a recompile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        with suppress(OSError):
            content = self._get_path(sig, target_context).read_bytes()
            checksum, payload = content[:32], content[32:]
            if hashlib.sha256(payload).digest() == checksum:  # corrupt code would crash, not raise
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        payload = serialize.dumps(cres._reduce())
        with (
            suppress(OSError),
            write_atomically(self._get_path(sig, cres.target_context)) as temporary_path,
        ):
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)

    def _get_path(self, sig: Any, target_context: Any) -> Path:
        processor = target_context.codegen().magic_tuple()
        key = hashlib.sha256(repr((sig, processor, sys.version)).encode()).hexdigest()[:16]
        return get_cache_directory() / f"{self._name}-{key}"


def compile_kernel(function: Any = None, **options: Any) -> Any:
    """`numba.njit` for this package: it releases the GIL, and its code is cached on disk."""

    def compile_lazily(function: Any) -> Any:
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        dispatcher._cache = KernelCache(function)
        return dispatcher

    return compile_lazily if function is None else compile_lazily(function)
