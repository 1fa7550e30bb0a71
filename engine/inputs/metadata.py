"""An image's metadata: its orientation, and which tool generated or edited it.

Metadata can be forged or stripped, so it never proves anything. Only a tool's and a model's names
are kept: a prompt is the author's private text.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile

from hfi.common.orientation import EXIF_TRANSPOSES
from hfi.inputs.c2pa_claims import read_c2pa_claims
from hfi.inputs.declarations import (
    UNNAMED_TOOL,
    Claim,
    ClaimKind,
    Declaration,
    classify_source_type,
    find_generator_name,
    merge_claims,
)
from hfi.inputs.decoding import suppress_pillow_warnings
from hfi.inputs.xmp import parse_xmp_properties

_JSON_KEYS = {  # a key that only this tool writes
    "class_type": "ComfyUI",
    "last_node_id": "ComfyUI",
    "sui_image_params": "SwarmUI",
    "mflux_version": "MFLUX",
    "metadata_scheme": "Fooocus",
    "use_stable_diffusion_model": "Easy Diffusion",
}
_PNG_KEYWORDS = {
    **dict.fromkeys(("invokeai_metadata", "invokeai_graph", "sd-metadata", "Dream"), "InvokeAI"),
    "fooocus_scheme": "Fooocus",
    "use_stable_diffusion_model": "Easy Diffusion",
}
_JSON_MODEL = re.compile(
    r'"(?:ckpt_name|unet_name|base_model_name|use_stable_diffusion_model|model_name|model)": ?'
    r'(?:\{[^{}]{0,400}?"name": ?)?"([^"]{1,200})"'
)
_SETTINGS_LINE = re.compile(r"^Steps: \d+, .*\b(?:Seed|Sampler): .*$", re.M)
_EXIF_TEXT_TAGS = (Tag.ImageDescription, Tag.Make, Tag.Model, Tag.XPComment)
_XMP_KEYWORD = "XML:com.adobe.xmp"
_XMP_PREFILTER = re.compile("DigitalSource|AIGC", re.I)
_GB45438_LABELS: dict[str, ClaimKind] = {"1": "stated", "2": "possible", "3": "suspected"}


def read_orientation(image: Image.Image) -> int:
    """The EXIF orientation of a decoded image's current frame."""
    orientation = image.info.get("original_orientation") or _read_tags(image).get(Tag.Orientation)
    return orientation if isinstance(orientation, int) and orientation in EXIF_TRANSPOSES else 1


def read_declaration(image: Image.Image, file: IO[bytes] | None) -> Declaration:
    """Invalid metadata is ignored. C2PA manifests are read only if `file` is given."""
    return merge_claims(_collect_claims(image, file))


def _read_tags(image: Image.Image) -> dict[int, Any]:
    tags: dict[int, Any] = {}
    with suppress_pillow_warnings(), suppress(Exception):  # a bad EXIF block raises almost anything
        tags |= image.getexif()
        tags |= image.getexif().get_ifd(IFD.Exif)
    return tags


def _collect_claims(image: Image.Image, file: IO[bytes] | None) -> Iterator[Claim]:
    """The most specific first."""
    tags = _read_tags(image)
    texts = {str(name): value for name, value in image.info.items() if isinstance(value, str)}
    if isinstance(png_texts := image.info.get("text"), dict):
        texts |= png_texts
    for keyword, tool in _PNG_KEYWORDS.items():
        if keyword in texts:
            yield Claim("stated", _append_model(tool, _JSON_MODEL.search(texts[keyword])))
    comments = [
        tags.get(Tag.UserComment),
        *map(tags.get, _EXIF_TEXT_TAGS),
        image.info.get("comment"),
    ]
    for text in [*texts.values(), *map(_decode_text, comments)]:
        yield from (Claim("stated", tool) for tool in _parse_parameters(text))
        yield from _parse_gb45438_label(text, is_labeled=text is texts.get("AIGC"))
    # A JPEG stores its manifests in APP11 segments. The C2PA library would parse the whole file.
    lacks_manifests = isinstance(image, JpegImageFile) and "APP11" not in image.app
    if file is not None and image.format is not None and not lacks_manifests:
        yield from read_c2pa_claims(file, image.format)
    for software in (texts.get("Software"), tags.get(Tag.Software), tags.get(Tag.Make)):
        if name := find_generator_name(_decode_text(software)):
            yield Claim("software", name)
    packet = image.info.get("xmp") or texts.get(_XMP_KEYWORD) or tags.get(Tag.XMLPacket)
    yield from _collect_xmp_claims(_decode_text(packet))


def _decode_text(value: Any) -> str:
    """Also decodes an EXIF UserComment, whose first 8 bytes name its character code."""
    if isinstance(value, bytes) and value.startswith(b"UNICODE\0") and b"\0" in value[8:]:
        # Writers disagree on the byte order. Most characters are ASCII, whose high byte is 0.
        is_big_endian = value[8::2].count(0) > value[9::2].count(0)
        value = value[8:].decode("utf-16-be" if is_big_endian else "utf-16-le", "replace")
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if not isinstance(value, str):
        return ""
    return value.replace("\0", "").removeprefix("UNICODE").removeprefix("ASCII")


def _collect_xmp_claims(packet: str) -> Iterator[Claim]:
    if not (_XMP_PREFILTER.search(packet) or find_generator_name(packet)):
        return  # parsing is slow, and a packet can have megabytes of editing history
    for name, value, is_ingredient in parse_xmp_properties(packet):
        claims, local_name = [], name.rpartition(":")[2]
        if local_name in ("digitalsourcetype", "digitalsourcefiletype"):
            claims = [Claim(kind)] if (kind := classify_source_type(value)) else []
        elif local_name == "creatortool":
            claims = [Claim("software", tool)] if (tool := find_generator_name(value)) else []
        elif local_name == "aigc":
            claims = list(_parse_gb45438_label(value, is_labeled=True))
        for claim in claims:
            yield claim._replace(kind="edited") if is_ingredient else claim


def _parse_gb45438_label(text: str, is_labeled: bool) -> Iterator[Claim]:
    """China's label is a JSON object under the key `AIGC`. `is_labeled` text is only its value."""
    if '"Label' not in text or "{" not in text:
        return
    prefix, brace, rest = text.partition("{")
    try:
        label = json.JSONDecoder(strict=False).raw_decode(brace + rest)[0]
        is_labeled |= "AIGC" in label or "AIGC" in prefix or "ContentProducer" in label
        label = label.get("AIGC", label)
        label = json.loads(label) if isinstance(label, str) else label
        kind, producer = _GB45438_LABELS[str(label["Label"])], label.get("ContentProducer")
    except (KeyError, RecursionError, TypeError, ValueError):
        return
    if is_labeled:
        # Most producers are given as a registration number, which can be a citizen's ID.
        is_name = isinstance(producer, str) and producer and not re.search(r"\d{6}", producer)
        yield Claim(kind, f"{producer if is_name else UNNAMED_TOOL} (GB 45438 label)")


def _parse_parameters(text: str) -> Iterator[str]:
    for key, tool in _JSON_KEYS.items():
        if f'"{key}":' in text:
            yield _append_model(tool, _JSON_MODEL.search(text))
    if re.search(r'" --ddim_steps \d+ ', text):  # the command line of the original scripts
        yield _append_model("Stable Diffusion", re.search(r' --ckpt "([^"\[]+)', text))
    # AUTOMATIC1111's form: the prompt, then one last line of settings, in which prompts are quoted.
    for line in _SETTINGS_LINE.findall(text)[-1:]:
        settings = re.sub(r'"(?:[^"\\]|\\.)*"', '""', line)
        app = re.search(r", App: ([^,]+)", settings)
        tool = app[1] if app else "Stable Diffusion web UI"
        yield _append_model(tool, re.search(r", Model: ([^,]+)", settings))


def _append_model(tool: str, model: re.Match[str] | None) -> str:
    if model is None:
        return tool
    name = re.split(r"[/\\]", model[1].strip())[-1]  # a directory name can be personal data
    return f"{tool} ({re.sub(r'[.](safetensors|ckpt|gguf|sft)$', '', name)})"
