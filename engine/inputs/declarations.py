"""Claims about generative tools, in the terms that all metadata formats share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from hfi.result import Certainty

UNNAMED_TOOL = "a generative model"
_MAX_NAME_LENGTH = 120
# Whole words only. The dot of DALL·E is often a hyphen, or decoded in the wrong encoding.
_GENERATOR_PATTERN = re.compile(
    r"(?<![a-z])(?:NovelAI|Midjourney|Adobe[ _]Firefly|DALL(?:Â?[\W_])E|(?-i:DALLE)|Draw Things"
    r"|Ideogram|MFLUX|Fooocus|InvokeAI|ComfyUI|SwarmUI|Stable[ _]Diffusion|Leonardo\.Ai"
    r"|Easy Diffusion|DiffusionBee|Dreamina|Jimeng|Seedream|gpt-image|GPT-4o|Black Forest Labs"
    r"|Bing Image Creator)(?![a-z])",
    re.I,
)

# A `Certainty` is a claim that the tool generated the image. "software" only names the tool.
ClaimKind = Certainty | Literal["edited", "software"]
_SOURCE_TYPES: dict[str, ClaimKind] = {
    "trainedalgorithmicmedia": "stated",
    "compositewithtrainedalgorithmicmedia": "edited",
    "compositesynthetic": "edited",
}


class Claim(NamedTuple):
    kind: ClaimKind
    tool: str = UNNAMED_TOOL


@dataclass(frozen=True)
class Declaration:
    """The metadata fields of a `Row`."""

    declared: str | None = None
    declared_certainty: Certainty | None = None
    edited_with: str | None = None


def find_generator_name(text: str) -> str | None:
    match = _GENERATOR_PATTERN.search(text)
    return match[0] if match else None


def classify_source_type(source_type: object) -> ClaimKind | None:
    """`source_type` is an IPTC digital source type, as a URI, a QCode or a bare term."""
    if not isinstance(source_type, str):
        return None
    return _SOURCE_TYPES.get(re.split(r"[/:]", source_type.strip())[-1].lower())


def merge_claims(claims: Iterable[Claim]) -> Declaration:
    """Of each kind, the first claim that names its tool is used."""
    tools: dict[ClaimKind, str] = {}
    for kind, tool in claims:
        if tools.get(kind, UNNAMED_TOOL).startswith(UNNAMED_TOOL):
            tools[kind] = "".join(filter(str.isprintable, tool))[:_MAX_NAME_LENGTH] or UNNAMED_TOOL
    if software := tools.get("software"):
        # A generator that saved the file generated the image, unless only an edit is claimed.
        role: ClaimKind = "edited" if "edited" in tools and "stated" not in tools else "stated"
        if tools.get(role, UNNAMED_TOOL).startswith(UNNAMED_TOOL):
            tools[role] = software
    certainty = next((level for level in get_args(Certainty) if level in tools), None)
    declared, edited_with = tools[certainty] if certainty else None, tools.get("edited")
    if certainty == "stated" and edited_with == declared:
        edited_with = None
    return Declaration(declared, certainty, edited_with)
