import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfi.apps.cluster import object_store
from hfi.apps.cluster.object_store import Location


def test_s3_options_reach_pyarrow_and_secrets_stay_out_of_the_uri(monkeypatch):
    """With a region and credentials in the URI, PyArrow makes no request."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    location = Location.parse_uri("s3://user:secret@bucket/a b/c%20#.png?region=eu-west-3")
    assert location.file_system.region == "eu-west-3"
    assert location.path == "bucket/a b/c%20#.png"
    assert location.uri == "s3://bucket/a b/c%20#.png"
    assert Location.parse_uri("s3://user:secret@bucket?region=eu-west-3").path == "bucket"


def test_hdfs_paths_exclude_host_and_port(tmp_path, monkeypatch):
    """HDFS needs libhdfs, so the local file system, whose root is also "/", is its double."""
    root_uris = []

    def open_file_system(root_uri):
        root_uris.append(root_uri)
        return object_store.fs.LocalFileSystem(), "/"

    monkeypatch.setattr(object_store, "_open_file_system", open_file_system)
    (tmp_path / "a.png").write_bytes(b"content")
    (file,) = Location.parse_uri(f"hdfs://namenode:8020{tmp_path}/?user=hfi").list_files()
    assert file.uri == f"hdfs://namenode:8020{tmp_path}/a.png"
    assert file.open_file().read() == b"content"
    assert set(root_uris) == {"hdfs://namenode:8020/?user=hfi"}


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_local_paths_are_literal(tmp_path, scheme):
    path = tmp_path / "a?size=2#%41.png"
    assert Location.parse_uri(f"{scheme}{path}").path == str(path)


@given(st.text("ab/?#%@: é\n"), st.sampled_from(["", "?region=x&scheme=http"]))
def test_keys_are_literal(key, options):
    location = Location.parse_uri(f"s3://bucket/{key}{options}")
    assert location == Location(f"s3://bucket/{options}", key)
    assert location.uri == f"s3://bucket/{key}"
