import hashlib

import numpy as np
import pytest
from PIL import Image

from hfi.apps import cli
from hfi.apps.report.figures import orient_box
from tests.support.images import create_image, encode_image, write_images
from tests.support.printing import print_headings


def test_orient_box_applies_exif_rotation():
    assert orient_box((0, 0, 10, 20), (100, 50), 6) == [30, 0, 20, 10]


@pytest.mark.slow
def test_report_renders_self_contained_and_escaped_in_a_browser(engine_flags, tmp_path, page):
    exif, name = Image.Exif(), "<img src=x onerror=alert(1)>\u202e.jpg"
    exif[274] = 6
    (tmp_path / name).write_bytes(
        data := encode_image(create_image(264)[:200], "JPEG", exif=exif, quality=95)
    )
    (tmp_path / "empty.png").touch()
    report_path = tmp_path / "report.html"
    arguments = ["explain", str(tmp_path), "-o", str(report_path), *engine_flags]
    assert [cli.main(arguments), cli.main(arguments)] == [1, 2]
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(report_path.as_uri())
    names = page.locator("main h2").all_inner_texts()
    assert names == ["<img src=x onerror=alert(1)>\\u202e.jpg", "empty.png"]
    verdicts = page.locator(".verdict").all_inner_texts()
    assert verdicts == ["No generator's mark was found", "Could not be checked"]
    assert page.get_attribute(".image", "viewBox") == "0 0 200 264"  # after the EXIF transpose
    assert page.locator(".image .number").count() >= 1
    text = page.inner_text("body")
    assert hashlib.sha256(data).hexdigest() in text
    assert str(tmp_path.parent) not in report_path.read_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert [url for url in requests if not url.startswith("data:")] == [report_path.as_uri()]
    page.emulate_media(media="print", color_scheme="dark")
    color = page.locator(".verdict").first.evaluate("e => getComputedStyle(e).color")
    assert color == "rgb(0, 0, 0)"


@pytest.mark.slow
def test_printed_report_has_one_page_for_each_image(engine_flags, tmp_path, page):
    paths, report_path = write_images(tmp_path, 3, side=200), tmp_path / "report.html"
    assert cli.main(["explain", *map(str, paths), "-o", str(report_path), *engine_flags]) == 0
    page.goto(report_path.as_uri())
    for paper_format in ("A4", "Letter"):
        pages = print_headings(page, paper_format)
        for path, headings in zip(paths, pages, strict=False):
            assert [heading for heading in headings if heading.endswith(".png")] == [path.name]
            assert "A search for small generated areas" in headings  # no image is generated
        assert "Limits" in pages[-1]
    figure_names = page.locator("figure .file-name:visible").all_inner_texts()
    assert figure_names == [path.name for path in paths for _ in range(4)]
    assert "autoencoder" not in page.inner_text("body")


@pytest.mark.slow
def test_report_omits_only_the_heatmap_of_an_image_over_its_limit(engine_flags, tmp_path, capsys):
    path, report_path = tmp_path / "large.jpg", tmp_path / "report.html"
    Image.fromarray(np.tile(create_image(288), (21, 28, 1))).save(path)
    arguments = ["explain", str(path), "--overwrite", "-o", str(report_path), *engine_flags]
    assert cli.main(arguments) == 0
    assert "the heatmap is omitted (too large: 8064x6048" in capsys.readouterr().err
    html = report_path.read_text()
    assert ("too large for a map" in html, "<img" in html) == (True, False)
    assert "Could not be checked" not in html
    assert cli.main([*arguments, "--max-pixels", "1000000"]) == 1
    assert "Could not be checked" in report_path.read_text()
