import io
import os
import struct
import sys
import threading
import warnings
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import pillow_heif
import pyarrow as pa
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image, ImageFile

from hfi import ImageError
from hfi.inputs import memory_budget
from hfi.inputs.reader import read_image
from tests.support.images import create_image, encode_image

# Even dimensions: libheif shifts the chroma when it rotates an image with odd ones.
RGB = create_image(100)[:76, :90].copy()
GRAY = RGB[..., 0].copy()
OPAQUE = np.dstack([RGB, np.full_like(GRAY, 255)])


def read_pixels(item):
    return read_image(item, 512).pixels.numpy()


def encode_tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


class DlpackArray:
    """An array that implements only the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


pillow_heif.register_heif_opener()  # to write HEIF; reading does not depend on it


RGB_INPUT_FACTORIES = {
    "channels first": lambda: RGB.transpose(2, 0, 1),
    "tensor": lambda: torch.from_numpy(RGB).permute(2, 0, 1),
    "tensor with a gradient": lambda: (torch.from_numpy(RGB) / 255).requires_grad_(),
    "uint16": lambda: RGB * np.uint16(257),
    "uint16 tensor": lambda: torch.from_numpy(RGB * np.uint16(257)),
    "big-endian": lambda: (RGB * np.uint16(257)).astype(">u2"),
    "float64": lambda: RGB / 255,
    "float16": lambda: (RGB / 255).astype(np.float16),
    "negative strides": lambda: RGB[..., ::-1].copy()[..., ::-1],
    "read-only": lambda: np.asarray(Image.fromarray(RGB)),
    "opaque alpha": lambda: OPAQUE,
    "dlpack": lambda: DlpackArray(RGB),
    "pil": lambda: Image.fromarray(RGB),
    "open file": lambda: io.BytesIO(encode_image(RGB)),
    "hugging face cell": lambda: {"bytes": encode_image(RGB), "path": "a.png"},
    "arrow cell": lambda: pa.scalar({"bytes": encode_image(RGB), "path": None}),
    "bytearray": lambda: bytearray(encode_image(RGB)),
    "png with alpha": lambda: encode_image(OPAQUE),
    "16-bit png": lambda: cv2.imencode(".png", RGB[..., ::-1] * np.uint16(257))[1].tobytes(),
    "16-bit tiff": lambda: cv2.imencode(".tif", RGB[..., ::-1] * np.uint16(257))[1].tobytes(),
    "webp": lambda: encode_image(RGB, "WEBP", lossless=True),
    "bmp": lambda: encode_image(RGB, "BMP"),
    "jpeg 2000": lambda: encode_image(RGB, "JPEG2000"),
    "first frame": lambda: encode_image(
        RGB, "TIFF", save_all=True, append_images=[Image.new("L", (9, 9))]
    ),
}


@pytest.mark.parametrize("form", RGB_INPUT_FACTORIES)
def test_rgb_input_forms_give_same_pixels_and_score(engine, form):
    item = RGB_INPUT_FACTORIES[form]()
    assert np.array_equal(read_pixels(item), RGB)
    assert engine.score(item).score == engine.score(RGB).score


def test_read_image_keeps_exact_center_of_rgb_image_across_strips(monkeypatch):
    monkeypatch.setattr("hfi.inputs.decoded_image._STRIP_PIXELS", 5000)
    monkeypatch.setattr("hfi.inputs.samples._STAGING_PIXELS", 1500)
    pixels = np.random.default_rng(0).integers(0, 256, (301, 263, 3), np.uint8)
    image = read_image(Image.fromarray(pixels), 64)
    assert (image.left, image.top) == (80, 96)
    assert np.array_equal(image.pixels, pixels[96:208, 80:192])


@pytest.mark.parametrize("create_array", [np.ones, torch.ones])
def test_read_image_does_not_retain_callers_array(create_array):
    array = create_array((8, 8, 3), dtype=np.uint8 if create_array is np.ones else torch.uint8)
    image = read_image(array, 64)
    array[:] = 0
    assert image.pixels.all()


def test_grayscale_input_forms_give_same_pixels():
    gray_uint16 = GRAY * np.uint16(257)
    palette = Image.fromarray(GRAY).convert("P")
    forms = [
        GRAY,
        GRAY[None],
        gray_uint16,
        encode_image(gray_uint16),
        encode_image(gray_uint16, "TIFF"),
        encode_image(gray_uint16, "PPM"),
    ]
    forms += [
        encode_image(palette),
        encode_image(palette, "GIF"),
        encode_image(GRAY / np.float32(255), "TIFF"),
    ]
    gray_int32 = GRAY.astype(np.int32)
    forms += [
        Image.fromarray(gray_int32),
        encode_image(gray_int32, "TIFF"),
        Image.fromarray(gray_int32 * 257),
    ]
    forms += [
        encode_tiff(255 - GRAY, photometric="miniswhite"),
        encode_tiff(~gray_uint16, photometric="miniswhite"),
    ]
    for form in forms:
        assert np.array_equal(read_pixels(form), np.dstack([GRAY] * 3))


def test_read_image_composites_alpha_over_white():
    rgba = Image.fromarray(
        np.dstack([RGB, np.arange(GRAY.size).reshape(GRAY.shape).astype(np.uint8)])
    )
    expected = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")
    for form in (rgba, encode_image(rgba), np.array(rgba)):
        assert np.array_equal(read_pixels(form), expected)
    for dark in (np.full((4, 4), 7, np.uint8), np.full((4, 4), 7, np.uint16)):
        assert read_pixels(encode_image(dark, transparency=7)).min() == 255


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "TIFF", "LZW TIFF", "WEBP", "AVIF", "HEIF"]
)
@pytest.mark.parametrize("image", [RGB, GRAY], ids=["rgb", "gray"])
def test_exif_orientation_does_not_change_pixels(tmp_path, image_format, image):
    options = {"compression": "tiff_lzw"} if "LZW" in image_format else {}
    expected = read_pixels(encode_image(image, image_format.split()[-1], **options))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        path = tmp_path / "WRONG.GIF"
        path.write_bytes(
            encode_image(image, image_format.split()[-1], exif=exif.tobytes(), **options)
        )
        assert np.array_equal(read_pixels(path), expected), orientation
        if image_format != "HEIF":
            with Image.open(path) as opened:
                assert np.array_equal(read_pixels(opened), expected), orientation
                assert np.array_equal(read_pixels(opened), expected), orientation


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "GIF", "BMP"]
)
@pytest.mark.parametrize("lenient_host", [False, True])
def test_read_image_rejects_truncated_file(image_format, lenient_host, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_host)
    complete = encode_image(RGB, image_format)
    assert read_pixels(complete).shape == RGB.shape
    for fraction in (0.1, 0.6, 0.9):
        with pytest.raises(ImageError, match=r"damaged|truncated"):
            read_pixels(complete[: int(len(complete) * fraction)])


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        (encode_image(RGB, "EPS"), r"not supported \(PostScript"),
        (b"\xff\x0a" + bytes(60), r"not supported \(JPEG XL"),
        (io.StringIO("text"), "got text mode"),
        ("/no/such/file.png", "No such file"),
        ("/", "a directory"),
        (None, "NoneType is not an image"),
        (RGB.astype(np.int64), "int64"),
        (RGB > 9, "bool"),
        (RGB.astype(np.float32), r"must be in \[0, 1\]; got min=\d+, max=\d+"),
        (torch.full((3, 8, 8), torch.nan), "NaN"),
        (np.zeros((8, 8, 8), np.uint8), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (Image.new("RGB", (0, 0)), "no pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_image_error_names_cause(item, cause):
    with pytest.raises(ImageError, match=cause):
        read_pixels(item)


def test_read_image_rejects_pipe_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(ImageError, match="pipe"):
        read_pixels(tmp_path / "pipe.png")


def test_read_image_enforces_pixel_limit_from_header_without_warning():
    data = bytearray(encode_image(Image.new("1", (13000, 13000), 1)))
    with warnings.catch_warnings(action="error"):
        assert read_pixels(data).min() == 255
    data[16:24] = struct.pack(">II", 16000, 14000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ImageError, match="too large"):
        read_pixels(data[:100])


@settings(max_examples=60)
@given(
    st.integers(1, 700), st.integers(1, 700), st.sampled_from([64, 136]), st.sampled_from([0, 4])
)
def test_crop_center_matches_upscale_then_aligned_crop(width, height, size, margin):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )
    actual = read_image(image, size).crop_center(size, size + margin).numpy()
    scale = max(size / min(width, height), 1)
    complete = np.array(image.resize((round(width * scale), round(height * scale)), Image.BICUBIC))
    top, left = ((side - size) // 2 // 8 * 8 for side in complete.shape[:2])
    complete = np.pad(complete, ((0, margin), (0, margin), (0, 0)), "reflect")
    difference = np.abs(
        actual.astype(int) - complete[top:, left:][: size + margin, : size + margin]
    )
    # Pillow holds a box's corners in FP32, which can change the rounding.
    assert difference.max() <= (0 if scale == 1 else 2)


def test_crop_center_upscales_only_the_crop_region():
    assert read_image(np.zeros((1, 10**6), np.uint8), 1024).crop_center(1024, 1024).shape == (
        1024,
        1024,
        3,
    )


def assert_finite_score_or_error(engine, item):
    row = engine.score([item], on_error="report")[0]
    assert np.isfinite(row.score) != bool(row.error)


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
)
def test_score_is_finite_or_error_for_any_array(engine, array):
    assert_finite_score_or_error(engine, array)


@settings(max_examples=60)
@given(st.sampled_from(Image.MODES), st.integers(1, 90), st.integers(1, 90), st.randoms())
def test_score_is_finite_or_error_for_any_pil_mode(engine, mode, width, height, random):
    noise = np.random.default_rng(random.randrange(99)).bytes(4 * width * height)
    assert_finite_score_or_error(engine, Image.frombytes(mode, (width, height), noise))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP"]),
    st.integers(0, 400),
    st.integers(0, 255),
)
def test_score_is_finite_or_error_for_damaged_file(engine, image_format, offset, byte):
    data = bytearray(encode_image(RGB, image_format))
    data[offset] = byte
    assert_finite_score_or_error(engine, data)


def test_score_accepts_arrow_column_as_batch(engine):
    cells = [{"bytes": encode_image(RGB), "path": None}, None]
    for column in (pa.array(cells), pa.chunked_array([[encode_image(RGB)], [b"x"]])):
        result = engine.score(column, on_error="report")
        assert (result.score[0], bool(result.error[1])) == (engine.score(RGB).score[0], True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heic_orientation_comes_from_container_not_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(RGB, "HEIF", exif=exif.tobytes())
    old, new = (
        struct.pack(">HHIH", 274, 3, 1, value) for value in (orientation, orientation % 8 + 1)
    )
    assert data.count(old) == 1
    edited = read_image(data.replace(old, new), 512)
    assert np.array_equal(edited.pixels, read_pixels(data))
    assert edited.orientation == orientation


@pytest.mark.parametrize("size_field", ["32-bit", "64-bit", "to end of file"])
def test_heic_orientation_is_read_from_a_meta_box_after_a_large_mdat(size_field):
    exif = Image.Exif()
    exif[274] = 6
    original = encode_image(RGB, "HEIF", exif=exif.tobytes())
    meta_start, mdat_start = original.index(b"meta") - 4, original.index(b"mdat") - 4
    meta = original[meta_start:mdat_start]
    # Padding of the meta box's size keeps the offsets in `iloc` valid.
    body = bytes(len(meta)) + original[mdat_start + 8 :] + bytes(5_000_000)
    mdat = struct.pack(">I4s", len(body) + 8, b"mdat") + body
    if size_field == "64-bit":
        mdat = struct.pack(">I4sQ", 1, b"mdat", len(mdat)) + body[8:]
    elif size_field == "to end of file":
        meta = bytes(4) + meta[4:]
    actual = read_image(original[:meta_start] + mdat + meta, 512)
    assert actual.orientation == 6
    assert np.array_equal(actual.pixels, read_pixels(original))


def test_heic_without_pillow_heif_is_an_error_row_that_names_the_extra(engine, monkeypatch):
    batch = [encode_image(RGB, "HEIF"), encode_image(RGB, "AVIF")]
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    heic, avif = engine.score(batch, on_error="report")
    assert "`heic` extra" in heic.error
    assert avif.error is None


def test_read_image_skips_tiff_preview_and_rejects_raw_file():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(RGB)
    assert np.array_equal(read_pixels(file.getvalue()), RGB)
    dng = encode_tiff(RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0), True)])
    for raw in (dng, encode_tiff(RGB, subfiletype=1)):
        with pytest.raises(ImageError, match="raw file"):
            read_pixels(raw)


def test_read_image_reports_unreadable_valid_tiff_as_unsupported():
    for array in (RGB.astype(np.float32), GRAY.astype(np.complex64)):
        with pytest.raises(ImageError, match="format is not supported"):
            read_pixels(encode_tiff(array, photometric="rgb" if array.ndim == 3 else None))


def test_read_image_error_names_unsupported_variant():
    """Each file has the header of a variant, and the payload of a supported format."""
    jpeg, png = encode_image(RGB, "JPEG"), encode_image(RGB)
    height_offset = jpeg.index(b"\xff\xc0") + 5
    without_height = jpeg[:height_offset] + bytes(2) + jpeg[height_offset + 2 : -2]
    raw_tag, lerc_tag = (struct.pack("<HHIH", 259, 3, 1, value) for value in (1, 34887))
    cgbi = b"CgBI" + bytes(4)
    cgbi = struct.pack(">I", 4) + cgbi + struct.pack(">I", zlib.crc32(cgbi))
    codestream = encode_image(RGB, "JPEG2000", no_jp2=True)
    variants = {
        "hierarchical JPEG": jpeg.replace(b"\xff\xc0", b"\xff\xc5", 1),
        "arithmetic coding": jpeg.replace(b"\xff\xc0", b"\xff\xcb", 1),
        "JPEG-LS": jpeg.replace(b"\xff\xc0", b"\xff\xf7", 1),
        "DNL": without_height + b"\xff\xdc\0\4\0\x4c\xff\xd9",
        "LERC": encode_tiff(RGB).replace(raw_tag, lerc_tag),
        "TIFF with 8 channels": encode_tiff(np.dstack([GRAY] * 8), planarconfig="contig"),
        "JPEG 2000 with 5 channels": codestream[:40] + b"\0\5" + codestream[42:],
        "CgBI": png[:8] + cgbi + png[8:41] + png[43:],
        "VVC": encode_image(RGB, "HEIF").replace(b"hvc1", b"vvc1"),
        "PAM": b"P7\nWIDTH 1\n",
    }
    for name, data in variants.items():
        with pytest.raises(ImageError, match=rf"not supported \(.*{name}"):
            read_pixels(data)


@pytest.mark.parametrize("image", [RGB, GRAY], ids=["rgb", "gray"])
def test_read_image_accepts_complete_jpeg_without_end_marker(image):
    complete = encode_image(image, "JPEG", quality=92)
    trailer = bytes(8) + np.random.default_rng(1).bytes(100_000)
    for data in (complete[:-2], complete[:-2] + trailer):
        assert np.array_equal(read_pixels(data), read_pixels(complete))
    with pytest.raises(ImageError, match="truncated"):
        read_pixels(complete[:-100])


def test_read_image_accepts_generic_brand_and_large_metadata():
    avif = encode_image(RGB, "AVIF")
    assert np.array_equal(read_pixels(avif[:8] + b"mif1" + avif[12:]), read_pixels(avif))
    png, body = encode_image(RGB), b"workflow\0\0" + zlib.compress(b"x" * 30_000_000)
    for kind in (b"zTXt", b"iCCP"):
        chunk = (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )
        assert np.array_equal(read_pixels(png[:33] + chunk + png[33:]), RGB)


def test_memory_budget_is_shared_and_enforces_pixel_limits(make_engine):
    entered = threading.Event()

    def create_webp_stub(side):
        return SimpleNamespace(size=(side, side), format="WEBP", info={})

    def reserve_concurrently():
        with memory_budget.reserve_decode_memory(create_webp_stub(9000), 64, 210_000_000):
            entered.set()

    with memory_budget.reserve_decode_memory(create_webp_stub(9000), 64, 210_000_000):
        threading.Thread(target=reserve_concurrently).start()
        assert not entered.wait(0.2)
    assert entered.wait(60)
    with pytest.raises(ImageError, match="100 megapixels for WEBP"):
        memory_budget.reserve_decode_memory(create_webp_stub(13000), 64, 210_000_000).__enter__()
    with pytest.raises(ImageError, match="too large: 90x76"):
        make_engine(max_pixels=6000).score(encode_image(RGB))


def test_codec_out_of_memory_error_gives_one_error_row(engine, monkeypatch):
    """The out-of-memory error is simulated."""

    def raise_memory_error(_):
        raise MemoryError

    batch = [encode_image(RGB, "BMP"), RGB]
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_memory_error)
    assert engine.score(batch, on_error="report").error == [
        "out of memory while decoding the image",
        None,
    ]


def test_read_image_accepts_200_megapixels_and_restores_pillow_limit():
    limit = Image.MAX_IMAGE_PIXELS
    assert read_pixels(encode_image(Image.new("L", (16320, 12240), 90), "JPEG")).mean() == 90
    assert limit == Image.MAX_IMAGE_PIXELS


def test_score_raises_with_index_or_reports_invalid_item(engine):
    batch = [create_image(), b"nonsense", create_image(64, 1)]
    with pytest.raises(ImageError, match="item 1: not a JPEG") as raised:
        engine.score(batch)
    assert raised.value.index == 1
    result = engine.score(batch, on_error="report")
    assert [bool(error) for error in result.error] == [False, True, False]
    assert np.isnan(result.score[1])
    assert np.array_equal(result.score[::2], engine.score(batch[::2]).score)
