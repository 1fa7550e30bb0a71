import pyarrow.parquet as pq

from hfi import ImageError
from hfi.inputs import containers
from hfi.inputs.discovery import SkippedFiles
from tests.support.containers import IMAGES, MEMBERS, write_parquet, write_zip
from tests.support.images import write_shard


def read_contents(path):
    members = containers.read_members(str(path), SkippedFiles())
    return [
        (name.partition("::")[2], None if isinstance(content, ImageError) else content)
        for name, content in members
    ]


def test_read_members_continues_after_damaged_member(tmp_path):
    def corrupt_and_read(path, pattern):
        data = bytearray(path.read_bytes())
        data[data.index(pattern) : data.index(pattern) + 4] = b"junk"
        path.write_bytes(data)
        return [content for _, content in read_contents(path)]

    expected = [IMAGES[0], None, IMAGES[2]]
    assert corrupt_and_read(write_shard(tmp_path / "a.tar", MEMBERS), b"1.image") == expected
    assert corrupt_and_read(write_zip(tmp_path / "a.zip", MEMBERS), IMAGES[1][500:520]) == expected
    parquet = write_parquet(tmp_path / "a.parquet", IMAGES)
    start = pq.read_metadata(parquet).row_group(1).column(1).dictionary_page_offset
    data = parquet.read_bytes()
    parquet.write_bytes(data[:start] + b"\xff" * 20 + data[start + 20 :])
    assert [content for _, content in read_contents(parquet)] == expected


def test_read_members_handles_truncated_oversized_and_duplicate_members(tmp_path, monkeypatch):
    shard = write_shard(tmp_path / "a.tar", [("a.png", image) for image in IMAGES])
    assert read_contents(shard) == list(zip(["a.png", "a.png#2", "a.png#3"], IMAGES, strict=True))
    shard.write_bytes(shard.read_bytes()[: len(IMAGES[0]) + 3000])
    assert read_contents(shard) == [("a.png", IMAGES[0]), ("a.png#2", None)]
    for name in ("junk.zip", "junk.parquet", "junk.tar"):
        (tmp_path / name).write_bytes(b"junk" * 300)
        assert [content for _, content in read_contents(tmp_path / name)] == [None]
    monkeypatch.setattr(containers.member, "MAX_MEMBER_BYTES", 100)
    assert {content for _, content in read_contents(write_zip(tmp_path / "b.zip", MEMBERS))} == {
        None
    }
