import pytest

from hfi import HfiError
from hfi.models.probes import create_probe_images


def test_cache_reports_full_disk(make_engine, tmp_path):
    with make_engine(cache=tmp_path / "cache.sqlite") as engine:
        engine._scheduler.cache._database.execute("PRAGMA max_page_count = 2")
        with pytest.raises(HfiError, match=r"cache\.sqlite as a cache: database or disk is full"):
            engine.score(create_probe_images(64, 24))
