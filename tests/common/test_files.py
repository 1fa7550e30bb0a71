from pathlib import Path

import pytest

from hfi.inputs import containers
from hfi.inputs.discovery import SkippedFiles


@pytest.mark.parametrize("url", ["s3://bucket/a", "https://example.invalid/a"])
def test_url_error_names_the_cause(url, engine):
    ((_, error),) = containers.read_members(f"{url}.tar", SkippedFiles())
    errors = [error.cause, *engine.score([url, Path(url)], on_error="report").error]
    assert all("URLs are not supported" in message for message in errors)
