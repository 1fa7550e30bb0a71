"""The page in a real browser, against a real server. Proxy responses are mocked.

Pastes and drops are synthetic events, except for the dropped directories.
"""

import csv
import hashlib
import io
import os
import re
import shutil
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import urljoin

import pillow_heif
import pytest
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect, sync_playwright

from hfi.apps.server import app
from hfi.result import COLUMNS
from tests.support.engines import block_network_calls
from tests.support.images import create_image, encode_image, write_images
from tests.support.names import DISGUISED_NAMES, ORDINARY_NAMES
from tests.support.printing import print_headings
from tests.support.processes import wait_until
from tests.support.server import is_ready, start_server

PNG, TESTABLE_PNG = encode_image(create_image()), encode_image(create_image(200))
INCONCLUSIVE_HEADLINE, ERROR_HEADLINE = "Cannot tell from the pixels", "Could not be checked"
NOT_DETECTED_HEADLINE = "No generator's mark was found"
PHONE_VIEWPORT = {"width": 360, "height": 640}
DISPATCH_EVENT_JS = """([content, name, kind]) => {
    const data = new DataTransfer();
    if (name) data.items.add(new File([new Uint8Array(content)], name));
    else data.setData("text/plain", content);
    document.dispatchEvent(kind === "paste"
        ? new ClipboardEvent(kind, {clipboardData: data})
        : new DragEvent(kind, {dataTransfer: data}));
}"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(make_engine):
    engine = make_engine(verdict=True)
    with start_server(lambda: engine, max_body=200_000) as client:
        wait_until(lambda: is_ready(client))
        yield str(client.base_url), engine


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("a browser test: it needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A new context in the shared browser. An uncaught exception in the page fails the test."""
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def select_files(page, *names, content=PNG):
    page.set_input_files(
        "#files", [{"name": n, "mimeType": "image/png", "buffer": content} for n in names]
    )


def expect_verdicts(page):
    return expect(page.locator("#results .verdict"))


def check_files(page, url, *names):
    page.goto(url)
    select_files(page, *names, content=TESTABLE_PNG)
    expect_verdicts(page).to_have_text([NOT_DETECTED_HEADLINE] * len(names))


def open_evidence(page, name):
    page.get_by_role("button", name=f"Show the evidence: {name}").press("Enter")


def expect_report(page, name):
    report = page.frame_locator("iframe")
    expect(report.get_by_role("heading", name=name)).to_be_in_viewport(ratio=1)
    expect(page.locator("iframe")).to_be_focused()
    return report


def select_file_again(page, content):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose the file again").click()
    chooser.value.set_files({"name": "any.png", "mimeType": "image/png", "buffer": content})


def export_csv(page):
    with page.expect_download() as download:
        page.click("#export")
    return download.value.path().read_bytes().decode("utf-8-sig")


def export_rows(page):
    return list(csv.DictReader(export_csv(page).splitlines()))


def read_storage(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")


def test_page_shows_verdict_and_evidence_by_keyboard_in_dark_mobile_viewport(server, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(server[0])
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        expect(page.locator("#select-files")).to_be_focused()
        page.keyboard.press("Enter")
    file = {"name": "<i>a\u202egnp.png", "mimeType": "image/png", "buffer": TESTABLE_PNG}
    chooser.value.set_files(file)
    expect_verdicts(page).to_have_text([NOT_DETECTED_HEADLINE])
    assert page.inner_text("#results .name") == "<i>a\\u202egnp.png"
    labels = page.locator("dt").all_inner_texts()
    assert labels == ["Looked for", "Evidence", "Metadata", "Keep in mind"]
    assert "No generator's mark" in page.text_content("#announcer")
    expect(page.locator(".thumbnail")).to_have_js_property("naturalWidth", 200)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 27)"
    open_evidence(page, "<i>")
    expect_report(page, "<i>")


@pytest.mark.slow
def test_page_queues_cancels_and_exports_concurrent_uploads(server, page, tmp_path):
    page.goto(server[0])
    with block_network_calls(server[1]):
        select_files(page, "=1+1;=2.png", "b.png", "c.png")
        select_files(page, "large.png", content=bytes(200_001))
        select_files(page, "junk.png", content=b"junk")
        page.set_input_files("#directory", write_images(tmp_path / "many", 65)[0].parent)
        expect(page.locator("#results li")).to_have_count(70)
        page.evaluate(DISPATCH_EVENT_JS, [list(PNG), "pasted.png", "paste"])
        page.evaluate(DISPATCH_EVENT_JS, [list(PNG), "dropped.png", "drop"])
        for name in ("b.png", "c.png"):  # one is running, and one waiting
            page.get_by_role("button", name=f"Cancel: {name}").click()
    expected = [ERROR_HEADLINE, ERROR_HEADLINE, INCONCLUSIVE_HEADLINE, "Canceled", "Canceled"]
    expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE] * 67 + expected)
    page.get_by_role("button", name="Try again: b.png").click()
    expect(page.locator("#summary")).to_have_text("72 files: 69 cannot tell, 3 not checked")
    rows = export_rows(page)
    assert [row["name"] for row in (rows[0], rows[5], rows[-1])] == [
        "'=1+1;'=2.png",
        "many/000.png",
        "dropped.png",
    ]
    assert ("limit of 0.2 MB" in rows[3]["error"], rows[2]["error"]) == (True, "canceled")


def test_csv_export_escapes_formulas_after_every_delimiter_in_every_column(server, page):
    text = '\t=a;=b\t@c\n-d\r+e;"=f; =g'
    page.goto(server[0])
    result = dict.fromkeys(columns := [*COLUMNS, "sha256"], text)
    result["words"] = {"headline": ERROR_HEADLINE, "facts": [], "shows_score": True}
    page.route("**/v1/score*", lambda route: route.fulfill(json={"results": [result]}))
    select_files(page, "=a;=b.png")
    expect_verdicts(page).to_have_text([ERROR_HEADLINE])
    content = export_csv(page)
    assert content.count("=g") == len(columns)
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter)
        cells = [cell.lstrip() for row in rows for cell in row]
        assert [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))] == []


def test_page_defers_uploads_until_authenticated_and_ready(make_engine, page):
    engine, warmup_done = make_engine(), threading.Event()
    with start_server(lambda: warmup_done.wait(120) and engine, token="sésame") as client:
        page.goto(str(client.base_url))
        state = expect(page.locator("#state"))
        state.to_contain_text("needs an access token")
        select_files(page, "a.png")
        for token, expected_text in (("wrong", "That token is wrong"), ("sésame", "warming up")):
            page.fill("#token", token)
            page.press("#token", "Enter")
            state.to_contain_text(expected_text)
        expect_verdicts(page).to_have_text(["Waiting"])
        warmup_done.set()
        expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE])
        page.reload()  # results that needed the token need it again
        state.to_contain_text("Nothing is checked until you enter it")
        assert (page.locator("#results li").count(), "same" in read_storage(page)) == (0, False)
        select_files(page, "b.png")
        page.fill("#token", "sésame")
        page.press("#token", "Enter")
        expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE] * 2)
        expect(page.locator("#results .name")).to_have_text(["b.png", "a.png"])
        expect(page.locator("#select-files")).to_be_focused()


@pytest.mark.parametrize("status", [502, None], ids=["502", "no_response"])
def test_page_retries_uploads_after_an_outage(server, page, status):
    page.goto(server[0])
    expect(page.locator("#state")).to_contain_text("Ready")
    page.route(
        "**/v1/**",
        lambda route: route.fulfill(status=status, body="<h1>Bad") if status else route.abort(),
    )
    select_files(page, "a.png")
    expect(page.locator("#state")).to_contain_text("cannot be reached")
    expect_verdicts(page).to_have_text(["Waiting"])
    page.unroute("**/v1/**")
    expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE])


def test_page_reports_proxy_500_as_file_error(server, page):
    page.goto(server[0])
    page.route("**/v1/score*", lambda route: route.fulfill(status=500, body="<h1>Oops"), times=1)
    select_files(page, "a.png")
    expect(page.locator("dd")).to_contain_text("HTTP 500")
    page.get_by_role("button", name="Try again").click()
    expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE])


@pytest.mark.slow
def test_every_report_has_height_scrolls_by_keyboard_and_closes(server, page):
    page.set_viewport_size(PHONE_VIEWPORT)
    check_files(page, server[0], "a.png", "b.png")
    for name in ("a.png", "b.png", "a.png"):
        open_evidence(page, name)
        report = expect_report(page, name)
        body, last_limit = report.locator("body"), report.locator("footer li").last
        assert body.bounding_box()["height"] > PHONE_VIEWPORT["height"]
        list_offset = page.evaluate("scrollY")
        expect(last_limit).not_to_be_in_viewport()
        page.keyboard.press("End")
        expect(last_limit).to_be_in_viewport(ratio=0.99)
        page.keyboard.press("Shift+Tab")
        expect(page.locator("#close")).to_be_focused()
        page.keyboard.press("Home")
        expect(report.locator("h1")).to_be_in_viewport()
        page.keyboard.press("PageDown")
        expect(report.locator("h1")).not_to_be_in_viewport()
        assert page.evaluate("scrollY") == list_offset
        page.click("iframe")
        page.keyboard.down("Escape")
        expect(page.locator("#evidence")).to_be_hidden()
        page.keyboard.up("Escape")
        expect(page.get_by_role("button", name=f"Show the evidence: {name}")).to_be_focused()


@pytest.mark.slow
def test_page_has_a_new_nonce_each_time_and_serves_only_its_assets(server, page):
    policies = {page.goto(server[0]).headers["content-security-policy"] for _ in range(2)}
    assert [bool(re.search(r"script-src 'nonce-[\w-]+';", p)) for p in policies] == [True, True]
    names = ("main.js", "style.css", "__init__.py", "index.html")
    statuses = [page.request.get(urljoin(server[0], f"page/{name}")).status for name in names]
    assert statuses == [200, 200, 404, 404]


@pytest.mark.slow
def test_scripts_run_neither_in_the_report_nor_in_its_print_copy(server, page):
    check_files(page, server[0], "a.png")
    code = "top.document.title = 'changed'"
    body = f'<h2>a.png</h2><script>{code}</script><img src="data:," onerror="{code}">'
    page.route("**/v1/explain*", lambda route: route.fulfill(body=body))
    open_evidence(page, "a.png")
    expect_report(page, "a.png")
    expect(page.locator("#print-copy img")).to_have_js_property("complete", True)
    assert page.get_attribute("iframe", "sandbox") == "allow-same-origin"
    assert page.title() != "changed"


@pytest.mark.slow
def test_printing_gives_the_whole_open_report_and_otherwise_the_list(server, page, tmp_path):
    check_files(page, server[0], "a.png", "b.png")
    open_evidence(page, "b.png")
    expected = expect_report(page, "b.png").locator("footer li, figcaption").all_text_contents()
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "saved.html")
    page_counts = [len(print_headings(page, paper_format)) for paper_format in ("A4", "A6")]
    page.emulate_media(media="print")
    assert page.locator("footer li:visible, figcaption:visible").all_text_contents() == expected
    expect(page.locator("#results")).to_be_hidden()
    page.emulate_media(media="null")
    page.keyboard.press("Escape")
    assert {"a.png", "b.png"} <= set(print_headings(page)[0])
    page.goto((tmp_path / "saved.html").as_uri())
    assert page_counts == [1, len(print_headings(page, "A6"))] != [1, 1]


@pytest.mark.slow
def test_back_closes_the_report_and_closing_it_leaves_no_history_entry(server, page):
    check_files(page, server[0], "a.png")
    for close_report in (page.go_back, page.locator("#close").click, page.go_back):
        open_evidence(page, "a.png")
        expect_report(page, "a.png")
        close_report()
        expect(page.locator("#evidence")).to_be_hidden()
    page.go_back()
    assert page.url == "about:blank"
    page.go_forward()
    expect_verdicts(page).to_have_text([NOT_DETECTED_HEADLINE])


@pytest.mark.slow
def test_reload_keeps_results_but_no_pixels_and_evidence_needs_the_same_file(server, page):
    check_files(page, server[0], "a.png", "b.png")
    select_files(page, "c.tif", content=encode_image(create_image(), "TIFF"))
    expect(page.locator("#summary")).to_have_text("3 files: 2 with no mark found, 1 cannot tell")
    expected = page.inner_text("#results"), export_csv(page)
    page.reload()
    assert (page.inner_text("#results"), export_csv(page)) == expected
    assert "data:" not in read_storage(page).replace("metadata:", "")
    other_tab = page.context.new_page()
    other_tab.goto(server[0])
    assert "a.png" not in read_storage(other_tab)
    other_tab.close()
    open_evidence(page, "a.png")
    select_file_again(page, PNG)
    expect(page.locator("#evidence-state")).to_contain_text("not the file that was checked")
    select_file_again(page, TESTABLE_PNG)
    expect_report(page, "a.png")


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["cleared", "expired"])
def test_stored_results_are_deleted(server, page, cause):
    check_files(page, server[0], "a.png")
    page.reload()
    assert "a.png" in read_storage(page)
    if cause == "cleared":
        page.once("dialog", lambda dialog: dialog.accept())
        page.click("#clear")
        expect(page.locator("#select-files")).to_be_focused()
    else:
        page.goto("about:blank")
        page.clock.set_system_time(datetime.now(UTC) + timedelta(minutes=61))
        page.go_back()
    expect(page.locator("#state")).to_contain_text("Ready")
    assert (page.locator("#results li").count(), "a.png" in read_storage(page)) == (0, False)


@pytest.mark.slow
def test_reload_warns_only_if_work_or_results_would_be_lost(server, page):
    warnings = []
    page.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))

    def count_warnings_after_reload():
        page.click("h1")  # a browser warns only after a user's gesture
        page.reload()
        return len(warnings)

    check_files(page, server[0], "a.png")
    assert count_warnings_after_reload() == 0
    with block_network_calls(server[1]):
        select_files(page, "b.png")
        assert count_warnings_after_reload() == 1
    expect_verdicts(page).to_have_text([ERROR_HEADLINE, NOT_DETECTED_HEADLINE])
    page.evaluate(  # fills the storage quota
        """() => {
        sessionStorage.clear();
        for (let length = 1 << 23; length; length >>= 1) {
            try { sessionStorage.setItem(length, "x".repeat(length)); } catch {}
        }}"""
    )
    assert count_warnings_after_reload() == 2


@pytest.mark.slow
@pytest.mark.parametrize("change", ["moved", "overwritten"])
def test_evidence_reports_a_file_that_changed_on_disk(server, page, tmp_path, change):
    (path := tmp_path / "a.png").write_bytes(PNG)
    os.utime(path, (1e9, 1e9))
    page.goto(server[0])
    page.set_input_files("#files", path)
    expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE])
    if change == "moved":
        path.rename(tmp_path / "b.png")
    else:
        path.write_bytes(TESTABLE_PNG)
    open_evidence(page, "a.png")
    expect(page.locator("#evidence-state")).to_contain_text("The file was moved, changed")
    select_file_again(page, PNG)
    assert "score" not in expect_report(page, "a.png").locator("body").inner_text()  # too small


@pytest.mark.slow
def test_frozen_server_times_out_with_the_cause_in_view_and_recovers(server, page, monkeypatch):
    release, describe_row = threading.Event(), app.describe_row
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(server[0])
    # This call blocks the server's event loop.
    monkeypatch.setattr(app, "describe_row", lambda *a: release.wait(120) and describe_row(*a))
    try:
        select_files(page, *(f"{index}.png" for index in range(6)))
        page.locator("#results li").last.scroll_into_view_if_needed()
        expect(page.locator("#state")).to_contain_text("took too long to answer")
        expect(page.locator("#state")).to_be_in_viewport(ratio=1)
        expect(page.locator("h1")).not_to_be_in_viewport()
        expect_verdicts(page).to_have_text(["Waiting"] * 6)
    finally:
        release.set()
    expect_verdicts(page).to_have_text([INCONCLUSIVE_HEADLINE] * 6)


@pytest.mark.slow
def test_idle_page_reports_an_unreachable_server(server, page):
    page.goto(server[0])
    expect(page.locator("#state")).to_contain_text("Ready")
    page.context.set_offline(True)
    expect(page.locator("#state")).to_contain_text("cannot be reached")


@pytest.mark.slow
def test_pasted_images_get_distinct_names_and_scroll_into_view(server, page):
    page.set_viewport_size(PHONE_VIEWPORT)
    check_files(page, server[0], "a.png", "b.png")
    for name in ("pasted-1.png", "pasted-2.png"):
        page.locator("footer").scroll_into_view_if_needed()
        page.evaluate(DISPATCH_EVENT_JS, [list(PNG), "image.png", "paste"])
        verdict = page.locator("#results li", has_text=name).locator(".verdict")
        expect(verdict).to_have_text(INCONCLUSIVE_HEADLINE)
        expect(verdict).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_pasted_link_and_empty_directory_get_a_notice(server, page, tmp_path):
    def drop_directory():
        data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
        session = page.context.new_cdp_session(page)
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data})

    page.goto(server[0])
    page.evaluate(DISPATCH_EVENT_JS, [f"{server[0]}/a.png", None, "paste"])
    expect(page.locator("#notice")).to_contain_text("Links and text cannot be checked")
    (tmp_path / ".DS_Store").touch()
    drop_directory()
    expect(page.locator("#notice")).to_have_text("That folder has no files to check.")
    write_images(tmp_path / "nested", 2)
    drop_directory()
    expected = [f"{tmp_path.name}/nested/00{index}.png" for index in range(2)]
    expect(page.locator("#results .name")).to_have_text(expected)
    expect(page.locator("#notice")).to_be_empty()


@pytest.mark.slow
def test_heic_gets_a_thumbnail_in_its_display_orientation(server, page):
    exif = Image.Exif()
    exif[274] = 6
    heif = pillow_heif.from_pillow(Image.fromarray(create_image(128)[:64]))
    heif.save(file := io.BytesIO(), exif=exif.tobytes())
    page.goto(server[0])
    select_files(page, "a.heic", content=file.getvalue())
    expect(page.locator(".thumbnail")).to_have_js_property("naturalWidth", 64)
    expect(page.locator(".thumbnail")).to_have_js_property("naturalHeight", 128)


@pytest.mark.slow
def test_csv_has_hash_and_time_and_no_score_for_an_untested_image(server, page):
    start_time, metadata = datetime.now(UTC).replace(microsecond=0), PngImagePlugin.PngInfo()
    check_files(page, server[0], "a.png")
    metadata.add_text("parameters", "a cat\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 1")
    select_files(page, "declared.png", content=encode_image(create_image(), pnginfo=metadata))
    expect(page.locator("#summary")).to_have_text(
        "2 files: 1 with an AI label in the metadata, 1 with no mark found"
    )
    row, small_row = export_rows(page)
    assert float(row["score"]) == pytest.approx(server[1].score(TESTABLE_PNG).score[0], abs=1e-7)
    assert row["sha256"] == hashlib.sha256(TESTABLE_PNG).hexdigest()
    assert start_time <= datetime.fromisoformat(row["checked_at"]) <= datetime.now(UTC)
    assert (small_row["score"], small_row["ae"]) == ("", "")


@pytest.mark.slow
def test_names_are_escaped_as_on_the_server(server, page):
    page.goto(server[0])
    select_files(page, *ORDINARY_NAMES, *DISGUISED_NAMES)
    expected = [*ORDINARY_NAMES, *DISGUISED_NAMES.values()]
    assert page.locator("#results .name").all_text_contents() == expected


@pytest.mark.slow
def test_evidence_shows_progress_and_focus_survives_hidden_buttons(server, page):
    page.goto(server[0])
    for selector, successor in (("#cancel-all", "#export"), (".cancel:visible", "li:first-child")):
        with block_network_calls(server[1]):
            select_files(page, "a.png")
            page.focus(selector)
        expect(page.locator(successor)).to_be_focused()
    with block_network_calls(server[1]):
        page.locator(".show-evidence").first.click()
        expect(page.locator("#evidence-state")).to_contain_text("Gathering the evidence")
        expect(page.locator("#evidence-progress")).to_be_in_viewport()
    expect_report(page, "a.png")
