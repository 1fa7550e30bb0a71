"""Claims from the manifests of a C2PA store."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import IO, Any

from hfi.inputs.declarations import (
    UNNAMED_TOOL,
    Claim,
    classify_source_type,
    find_generator_name,
)

JsonObject = dict[str, Any]
_MIME_SUBTYPES = {"MPO": "jpeg", "HEIF": "heic"}
# These change no content, so a source type on one of them describes the whole image.
_NON_EDITORIAL_ACTIONS = tuple(
    f"c2pa.{name}" for name in ("opened", "converted", "transcoded", "repackaged", "published")
)
# Signing libraries and services, and names that consist of generic words.
_UNINFORMATIVE_NAME = re.compile(
    r"c2pa|contentauth|truepic|^(?:\W|\d|api|sdk|app|web|server|service|generator|unknown)*$", re.I
)


def read_c2pa_claims(file: IO[bytes], image_format: str) -> Iterator[Claim]:
    import c2pa

    file.seek(0)
    mime_type = f"image/{_MIME_SUBTYPES.get(image_format, image_format.lower())}"
    try:
        with c2pa.Reader(mime_type, file, context=_get_offline_context()) as reader:
            store = json.loads(reader.json())
    except c2pa.C2paError:  # no store, or an invalid one
        return
    yield from collect_store_claims(store)


@cache
def _get_offline_context() -> Any:
    """Disables network access. Signatures are not verified, since no result depends on them."""
    import c2pa

    disabled = ("remote_manifest_fetch", "ocsp_fetch", "verify_after_reading")
    return c2pa.Context.from_dict({"verify": dict.fromkeys(disabled, False)})


def collect_store_claims(store: JsonObject) -> Iterator[Claim]:
    """Traverses the ingredients of the active manifest, breadth first.

    Only a chain of `parentOf` ingredients describes the image itself. Any other generated
    ingredient is a part of the image or an input to it, and so an edit.
    """
    queue = [(store.get("active_manifest"), True)]
    for label, is_ancestor in queue:
        manifest = store["manifests"].get(label, {})
        for claim in _collect_manifest_claims(manifest):
            yield claim if is_ancestor else claim._replace(kind="edited")
        for ingredient in _get_objects(manifest, "ingredients"):
            is_parent = is_ancestor and ingredient.get("relationship") == "parentOf"
            source_type = ingredient.get("digitalSourceType", ingredient.get("digital_source_type"))
            if kind := classify_source_type(source_type):
                yield Claim(kind if is_parent else "edited")
            if (entry := (ingredient.get("active_manifest"), is_parent)) not in queue:
                queue.append(entry)


def _collect_manifest_claims(manifest: JsonObject) -> list[Claim]:
    parents = [
        ingredient
        for ingredient in _get_objects(manifest, "ingredients")
        if ingredient.get("relationship") == "parentOf"
    ]
    has_parent_manifest = any("active_manifest" in parent for parent in parents)
    claims: list[Claim] = []
    vendor_claims: list[Claim] = []
    for assertion in _get_objects(manifest, "assertions"):
        label, data = str(assertion.get("label")), assertion.get("data")
        data = data if isinstance(data, dict) else {}
        if label.startswith("c2pa.actions"):
            claims += _collect_action_claims(manifest, data, has_parent_manifest)
        elif "ideogram" in label.split("."):  # com.ideogram.generation
            vendor_claims.append(Claim("edited" if parents else "stated", "Ideogram"))
        elif kind := classify_source_type(data.get("Iptc4xmpExt:DigitalSourceType")):
            claims.append(Claim(kind, _get_tool_name(manifest, None)))
    return claims or vendor_claims


def _collect_action_claims(
    manifest: JsonObject, assertion: JsonObject, has_parent_manifest: bool
) -> Iterator[Claim]:
    templates, agents = (_get_objects(assertion, key) for key in ("templates", "softwareAgents"))
    actions = _get_objects(assertion, "actions")
    actions += [related for action in actions for related in _get_objects(action, "related")]
    for action in actions:
        name, parameters = action.get("action"), action.get("parameters")
        parameters = parameters if isinstance(parameters, dict) else {}
        # An action overrides its own template, which overrides the template for all actions.
        layers = [t for key in ("*", name) for t in templates if t.get("action") == key]
        source_type = agent = None
        for layer in [*layers, action]:
            source_type = layer.get("digitalSourceType") or source_type
            index = layer.get("softwareAgentIndex")
            if isinstance(index, int) and 0 <= index < len(agents):
                agent = agents[index]
            agent = layer.get("softwareAgent") or agent
        if partner_type := parameters.get("com.adobe.digitalSourceType"):  # a third party's model
            source_type, agent = partner_type, parameters.get("com.adobe.details") or agent
        tool, kind = _get_tool_name(manifest, agent), classify_source_type(source_type)
        if name == "c2pa.created":
            if source_type is None and find_generator_name(tool):
                kind = "stated"
        elif kind is not None:
            is_explicit = partner_type or "digitalSourceType" in action
            if name not in _NON_EDITORIAL_ACTIONS or not is_explicit or has_parent_manifest:
                kind = "edited"
        if kind is not None:
            yield Claim(kind, tool)


def _get_tool_name(manifest: JsonObject, agent: object) -> str:
    """The software agent's name if it is informative, else the signer's or claim generator's."""
    agent_info = agent if isinstance(agent, dict) else {"name": agent}
    if agent_name := _normalize_name(agent_info.get("name")):
        return agent_name
    generators = [info.get("name") for info in _get_objects(manifest, "claim_generator_info")]
    generators.append(manifest.get("claim_generator"))
    issuer = (manifest.get("signature_info") or {}).get("issuer")
    names = [name for name in map(_normalize_name, [*generators, issuer]) if name]
    if agent and not any(map(find_generator_name, names[:1])):
        # A service that calls its agent "API" is best identified by its certificate.
        names.insert(0, _normalize_name(issuer))
    name = next(filter(None, names), UNNAMED_TOOL)
    version = agent_info.get("version")  # OpenAI puts the model here
    return f"{name} ({version})" if find_generator_name(str(version)) else name


def _normalize_name(name: object) -> str:
    """`App/1.2 c2pa-rs/0.31` -> `App`. The result is empty if `name` identifies no product."""
    if not isinstance(name, str):
        return ""
    product = re.sub(r"(?:^| )\S*c2pa\S*/.*|/v?\d.*", "", name[:200], flags=re.I).strip()
    if _UNINFORMATIVE_NAME.search(product):
        return find_generator_name(product) or ""
    return product


def _get_objects(parent: JsonObject, key: str) -> list[JsonObject]:
    """The objects in the array `parent[key]`. Assertions are untrusted, and can hold any type."""
    items = parent.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
