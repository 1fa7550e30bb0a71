"""A self-contained HTML page that shows the evidence for each verdict."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

import hfi
from hfi import Engine, Explanation, ImageError, Row
from hfi.apps.descriptions import (
    MIN_VALIDATED_FPR,
    describe_row,
    format_family_names,
    format_probability,
    get_family_name,
)
from hfi.apps.escaping import escape_unprintable
from hfi.apps.report import figures
from hfi.common.errors import ImageTooLargeError

_MAX_IMAGE_SIDE = 900  # pixels


def create_section(
    engine: Engine, name: str, image: str | bytes, maps: bool = True
) -> dict[str, Any]:
    """Return one image's template variables. Reports are shared, so `name` loses its directory."""
    section: dict[str, Any] = {"name": escape_unprintable(PurePath(name).name)}
    try:
        explanation, section["heatmap_error"] = _explain_image(engine, image, maps)
    except ImageError as error:
        description = describe_row(Row.from_error(error.cause), engine.ae, engine.fpr)
        return section | {"kind": "error", "error": error.cause, "description": description}
    row, content = explanation.row, image if isinstance(image, bytes) else Path(image).read_bytes()
    thumbnail = Image.fromarray(explanation.image)
    thumbnail.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    oriented_thumbnail = figures.apply_orientation(thumbnail, explanation.orientation)
    section |= {
        "kind": row.verdict,
        "description": describe_row(row, engine.ae, engine.fpr),
        "sha256": hashlib.sha256(content).hexdigest(),
        "score": row.score,
        "image_uri": figures.encode_data_uri(oriented_thumbnail),
        "width": oriented_thumbnail.width,
        "height": oriented_thumbnail.height,
        "font_size": max(oriented_thumbnail.size) / 26,
        "tiles": [],
    }
    if not explanation.findings or engine.fpr is None:
        return section
    label = row.family or min(explanation.findings, key=lambda ae: row.per_ae[ae]["p_value"])
    finding, scale = explanation.findings[label], thumbnail.width / explanation.image.shape[1]
    boxes = np.multiply(finding.boxes, scale).tolist()
    section |= {
        "family": get_family_name(label),
        "inverted_edits": " and ".join(finding.undone),
        "hypothesis_count": sum(item.tried for item in explanation.findings.values()),
        "tiles": [
            figures.orient_box(box, thumbnail.size, explanation.orientation) for box in boxes
        ],
        "ratio_chart": figures.create_ratio_chart(finding.moved, finding.turned),
        "p_value_chart": figures.create_p_value_chart(row.p_value, engine.fpr),
    }
    if explanation.heat:
        heatmap = figures.overlay_heatmap(
            thumbnail, np.minimum.reduce(list(explanation.heat.values()))
        )
        section["heatmap_uri"] = figures.encode_data_uri(
            figures.apply_orientation(heatmap, explanation.orientation)
        )
    return section


def _explain_image(
    engine: Engine, image: str | bytes, maps: bool
) -> tuple[Explanation, str | None]:
    """Return the explanation, and the cause if it lacks the heatmap that `maps` requests."""
    try:
        return engine.explain(image, maps=maps), None
    except ImageTooLargeError as error:
        if not maps:
            raise
        # The heatmap has the lower pixel limit. Past the engine's own, this call raises too.
        return engine.explain(image, maps=False), error.cause


def render_report(engine: Engine, sections: Sequence[dict[str, Any]]) -> str:
    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True)
    return environment.get_template("report.html").render(
        sections=sections,
        engine=engine,
        date=datetime.now(UTC).strftime("%Y-%m-%d at %H:%M UTC"),
        version=hfi.__version__,
        families=format_family_names(engine.ae),
        fpr_text=engine.fpr and format_probability(engine.fpr),
        validated_fpr_text=format_probability(MIN_VALIDATED_FPR),
        heatmap_color=figures.HEATMAP_COLOR,
    )
