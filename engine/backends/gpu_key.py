"""Names the part of the artifact directory that is valid for one GPU model and software stack."""

import hashlib
import re
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch

from hfi import kernels


@cache
def get_gpu_directory(device: torch.device) -> str:
    """A relative path. A new torch, Triton, cuDNN or kernel source gives a new one."""
    versions = [torch.__version__, str(torch.backends.cudnn.version())]
    versions += [distribution.version for distribution in distributions(name="triton")][:1]
    root = Path(kernels.__file__).parent
    sources = [root / "winograd.py", *sorted((root / "cuda").rglob("*.py"))]
    sha = hashlib.sha256(b"".join([" ".join(versions).encode(), *map(Path.read_bytes, sources)]))
    name = re.sub(r"[^\w.]+", "-", torch.cuda.get_device_name(device))
    return f"gpu/{name}-{sha.hexdigest()[:12]}"
