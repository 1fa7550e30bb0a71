"""Containers as tools write them, and as downloads and disks damage them."""

import bz2
import gzip
import io
import lzma
import random
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfi import ImageError
from hfi.inputs import containers
from hfi.inputs.discovery import SkippedFiles
from tests.support.images import encode_image

IMAGES = [
    encode_image(x) for x in np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
]
MEMBERS = list(zip(["0.png", "1", "é" * 60 + ".png", "3.png"], IMAGES, strict=True))
CELLS = [{"bytes": image, "path": None} for image in IMAGES]
VIDEO = b"\0\0\0\x18ftypmp42" + bytes(60)
CODECS = {"gz": gzip, "bz2": bz2, "xz": lzma}


def build_tar(members=MEMBERS):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def build_zip(members=MEMBERS, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def build_parquet(columns, **options):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), write_page_checksum=True, **options)
    return buffer.getvalue()


def read_container(filename, content, skipped=None):
    """Return the images and the error messages, each by member name."""
    skipped = SkippedFiles() if skipped is None else skipped
    images, errors = {}, {}
    for path, value in containers.read_members(filename, skipped, lambda _: io.BytesIO(content)):
        name = path.partition("::")[2]
        if isinstance(value, ImageError):
            errors[name] = value.cause
        else:
            images[name] = value
    return images, errors


FIRST_ARCHIVES = {name: codec.compress(build_tar(MEMBERS[:2])) for name, codec in CODECS.items()}
CONTAINERS = {
    "plain.tar": build_tar(),
    **{f"single.tar.{suffix}": codec.compress(build_tar()) for suffix, codec in CODECS.items()},
    **{
        f"concatenated.tar.{suffix}": FIRST_ARCHIVES[suffix]
        + codec.compress(build_tar(MEMBERS[2:]))
        for suffix, codec in CODECS.items()
    },
    "stored.zip": build_zip(),
    "deflated.zip": build_zip(method=zipfile.ZIP_DEFLATED),
    "nested.zip": build_zip([("inner.zip", build_zip([("a.txt", b"text")])), *MEMBERS]),
    "cells.parquet": build_parquet({"photo": CELLS}, row_group_size=2, compression="none"),
    "lists.parquet": build_parquet({"pages": [IMAGES[:1], [], IMAGES[1:]]}, use_dictionary=False),
}


@pytest.mark.parametrize("filename", CONTAINERS)
@pytest.mark.parametrize("trial_count", [10, pytest.param(1000, marks=pytest.mark.slow)])
def test_damage_never_loses_an_image_without_an_error(filename, trial_count):
    content, generator = CONTAINERS[filename], random.Random(filename)
    images, errors = read_container(filename, content)
    assert (list(images.values()), errors) == (IMAGES, {})
    variants = {f"truncated to {size}": content[:size] for size in range(0, len(content), 512)}
    for _ in range(trial_count):
        offset, bit = generator.randrange(len(content)), generator.randrange(8)
        prefix, suffix = content[:offset], content[offset + 1 :]
        variants[f"truncated to {offset}"] = prefix
        variants[f"flipped {offset}:{bit}"] = prefix + bytes([content[offset] ^ 1 << bit]) + suffix
        variants[f"deleted {offset}"] = prefix + suffix
        variants[f"zeroed {offset}"] = (prefix + bytes(64) + suffix[63:])[: len(content)]
    for label, damaged in variants.items():
        if damaged in FIRST_ARCHIVES.values():
            continue  # the first archive alone is a valid file
        images, errors = read_container(filename, damaged, skipped := SkippedFiles())
        if filename == "plain.tar":  # no checksum covers the data, so only the count is known
            assert errors or len(images) + skipped.total() == len(IMAGES), label
        else:
            assert errors or list(images.values()) == IMAGES, label


@pytest.mark.parametrize("suffix", CODECS)
def test_block_compressed_tar_with_padding_is_read_whole(suffix):
    content = build_tar()
    blocks = [CODECS[suffix].compress(content[i : i + 700]) for i in range(0, len(content), 700)]
    assert read_container(f"a.tar.{suffix}", bytes(4).join([*blocks, b""])) == (dict(MEMBERS), {})


def test_tar_reader_distinguishes_padding_from_missing_data():
    content = build_tar()
    assert read_container("a.tar", content.ljust(1 << 16, b"\0")) == (dict(MEMBERS), {})
    preallocated = build_tar(MEMBERS * 4)
    images, errors = read_container("a.tar", preallocated[:1536].ljust(len(preallocated), b"\0"))
    assert (list(images), list(errors)) == (["0.png"], ["byte 1536"])
    assert "zero bytes" in read_container("a.tar", bytes(1 << 16))[1]["byte 0"]


@pytest.mark.slow
def test_tar_reader_rejects_gigabytes_of_zeros():
    assert "zero bytes" in read_container("a.tar.bz2", bz2.compress(bytes(1 << 24)) * 1000)[1][""]


def test_damage_after_an_extended_header_loses_one_member():
    content = bytearray(build_tar())
    content[content.index(IMAGES[2]) - tarfile.BLOCKSIZE] ^= 1
    images, errors = read_container("a.tar", bytes(content))
    assert (list(images), len(errors)) == (["0.png", "1", "3.png"], 1)


def test_numbered_names_do_not_collide():
    members = [(name, IMAGES[0]) for name in ("a", "a#2", "a", "a", "a#3")]
    images, _ = read_container("a.tar", build_tar(members))
    assert list(images) == ["a", "a#2", "a#3", "a#4", "a#3#2"]


def test_zip_reader_handles_name_encodings_prefixes_and_unsupported_methods():
    content = build_zip([("caf__.png", IMAGES[0]), ("na_ve.png", IMAGES[1])])
    content = content.replace(b"caf__", "café".encode()).replace(b"na_ve", "naïve".encode("cp437"))
    expected = {"café.png": IMAGES[0], "naïve.png": IMAGES[1]}
    assert read_container("a.zip", content) == (expected, {})
    assert read_container("a.zip", b"#!/bin/sh\n" + content) == (expected, {})
    assert "concatenated" in read_container("a.zip", content + content)[1][""]
    deflate64 = bytearray(content)
    struct.pack_into("<H", deflate64, content.index(b"PK\1\2") + 10, 9)
    assert "Deflate64" in read_container("a.zip", bytes(deflate64))[1]["café.png"]


def test_parquet_images_are_found_by_content_at_any_depth():
    binary_map = pa.map_(pa.string(), pa.binary())
    columns = {
        "data": pa.array([IMAGES[0], None], pa.large_binary()),
        "data.2": pa.array([None, IMAGES[1]]).dictionary_encode(),
        "turns": [[{"text": "a", "shots": CELLS[:2]}, {"text": "b", "shots": None}], None],
        "by_name": pa.array([[], [("left", IMAGES[2])]], binary_map),
        "pair": pa.array([IMAGES[:2], IMAGES[2:]], pa.list_(pa.binary(), 2)),
        "video": [{"bytes": VIDEO, "path": None}, {"bytes": None, "path": "a.mp4"}],
        "hash": [b"BM" + bytes(range(1, 31)), b"P5\xff" + bytes(29)],
        "image": [b"junk", None],
        "photo": [{"bytes": None, "path": "a.jpg"}, None],
    }
    images, errors = read_container("a.parquet", build_parquet(columns), skipped := SkippedFiles())
    assert images == {
        "data/0": IMAGES[0],
        "data.2/1": IMAGES[1],
        "turns/0/0/shots/0": IMAGES[0],
        "turns/0/0/shots/1": IMAGES[1],
        "by_name/1/0/1": IMAGES[2],
        **{f"pair/{index // 2}/{index % 2}": IMAGES[index] for index in range(4)},
        "image/0": b"junk",  # becomes an error row when it is decoded
    }
    assert list(errors) == ["image/1", "photo/0"]
    assert skipped == {"in column video": 2, "in column hash": 2}
