"""The supported image formats, and the signatures of common unsupported ones."""

from pathlib import PurePath

# Raster formats only. Pillow's full list has some, such as EPS, that start another program.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "JPEG2000", "PPM")
SUPPORTED_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF, BMP, JPEG 2000 or PPM"
RAW_FORMAT_NAME = "a camera's raw file"

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic"),
    *(".heif", ".hif", ".tif", ".tiff", ".gif", ".bmp", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm"),
)
_OTHER_HEIF_BRANDS = (b"mif2", b"mif3", b"avci", b"j2ki", b"jpeg", b"vvic")
# Image formats that are not read: (offset, signature) -> name.
_UNSUPPORTED_SIGNATURES = {
    (0, b"\xff\x0a"): "JPEG XL",
    (4, b"JXL \r\n"): "JPEG XL",
    (0, b"II\xbc\x01"): "JPEG XR",
    (0, b"8BPS"): "Photoshop",
    (0, b"gimp xcf"): "GIMP",
    (0, b"v/1\x01"): "OpenEXR",
    (0, b"#?RADIANCE"): "Radiance HDR",
    (0, b"qoif"): "QOI",
    (0, b"DDS "): "DDS",
    (0, b"P7\n"): "PAM",
    (0, b"PF\n"): "color PFM",
    **{(4, b"ftyp" + brand): "this variant of HEIF" for brand in _OTHER_HEIF_BRANDS},
    (0, b"\0\0\1\0"): "an icon",
    (0, b"%PDF"): "PDF",
    (0, b"%!PS"): "PostScript",
    (0, b"<svg"): "SVG",
    (0, b"FUJIFILMCCD"): RAW_FORMAT_NAME,
    (0, b"IIRO"): RAW_FORMAT_NAME,
    (0, b"IIU\0"): RAW_FORMAT_NAME,
    (4, b"ftypcrx "): RAW_FORMAT_NAME,
    (8, b"CR\2\0"): RAW_FORMAT_NAME,
}


def is_metadata_file(name: str) -> bool:
    """macOS leaves a "._" file beside each file that it copies."""
    return PurePath(name).name.startswith("._")


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES) and not is_metadata_file(name)


def identify_unsupported_format(header: bytes) -> str | None:
    for (offset, signature), name in _UNSUPPORTED_SIGNATURES.items():
        if header.startswith(signature, offset):
            return name
    return None


def describe_unsupported_format(name: str) -> str:
    return f"the image format is not supported ({name}): convert it to PNG"
