"""The properties of an XMP packet."""

from html.parser import HTMLParser
from typing import NamedTuple

_MAX_DEPTH = 64
_INGREDIENT_PROPERTIES = ("xmpmm:pantry", "xmpmm:ingredients")


class XmpProperty(NamedTuple):
    name: str  # lowercase, with its namespace prefix
    value: str
    is_ingredient: bool  # it describes a document that was placed in the image


def parse_xmp_properties(packet: str) -> list[XmpProperty]:
    parser = _PropertyParser()
    parser.feed(packet.replace("<![CDATA[", "").replace("]]>", ""))
    parser.close()
    return parser.properties


class _PropertyParser(HTMLParser):
    """An XML parser would reject a whole packet for one unescaped `&` or undeclared prefix."""

    def __init__(self) -> None:
        super().__init__()
        self.properties: list[XmpProperty] = []
        self._open_tags: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if not tag.startswith("rdf:"):  # RDF's elements only wrap the value of a property
            self._open_tags = [*self._open_tags[-_MAX_DEPTH:], tag]
        for name, value in attrs:
            if name in ("rdf:resource", "rdf:value"):
                self.handle_data(value or "")
            else:
                self._add_property(name, value or "")

    def handle_endtag(self, tag: str) -> None:
        while tag in self._open_tags and self._open_tags.pop() != tag:
            pass

    def handle_data(self, data: str) -> None:
        if self._open_tags and data.strip():
            self._add_property(self._open_tags[-1], data)

    def _add_property(self, name: str, value: str) -> None:
        is_ingredient = any(tag in self._open_tags for tag in _INGREDIENT_PROPERTIES)
        self.properties.append(XmpProperty(name, value.strip(), is_ingredient))
