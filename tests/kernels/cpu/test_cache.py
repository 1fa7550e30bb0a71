"""The disk cache of compiled CPU kernels."""

import os
import shutil
from pathlib import Path

import pytest

from hfi.kernels.cpu import cache
from tests.support.processes import run_python

COMPILE_SCRIPT = """
import sys, numpy, hfi.kernels.cpu as package
package.__path__[:] = sys.argv[1:]
from hfi.kernels.cpu.texture import sum_channels
assert sum_channels(numpy.ones(3, "u1")).tolist() == [3]
print("loaded" if sum_channels.stats.cache_hits else "compiled")
"""


@pytest.mark.slow
def test_kernel_cache_is_outside_the_package_and_keyed_by_all_sources(tmp_path):
    source = shutil.copytree(Path(cache.__file__).parent, tmp_path / "cpu")

    def run_kernel(cache_directory=tmp_path / "cache"):
        return run_python(
            COMPILE_SCRIPT, source, env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
        ).strip()

    assert [run_kernel(), run_kernel()] == ["compiled", "loaded"]
    (cache_file,) = (tmp_path / "cache").glob("kernels/*/*")
    cache_file.write_bytes(cache_file.read_bytes()[:-99] + bytes(99))
    assert run_kernel() == "compiled"
    (source / "gemm.py").write_text("# another kernel was edited")
    assert run_kernel() == "compiled"
    assert run_kernel(cache_directory=cache_file / "cannot-be-made") == "compiled"
    assert not list(source.rglob("*.nb[ic]"))
