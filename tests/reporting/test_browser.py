import io
import shutil

import pytest
from PIL import Image

from tests.reporting.pages import MARKUP, make_page

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser_session(tmp_path_factory):
    """A Chromium tab with a report, and the lists of its requests and its console messages."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    page, overlay = make_page(30, ["Long_" * 20, MARKUP, "Liver"]), io.BytesIO()
    Image.new("RGB", (1152, 460)).save(overlay, "jpeg")
    page.add_overlays(lambda example: overlay.getvalue())
    path = tmp_path_factory.mktemp("browser") / "report.html"
    page.write_html(path)
    requests, console_messages = [], []
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: console_messages.append(message.text))
        tab.on("pageerror", console_messages.append)
        tab.goto(path.as_uri())
        yield tab, requests, console_messages


def read_column(table, position):
    return table.locator(f"tbody tr:visible > :nth-child({position})").all_inner_texts()


def test_tables_are_sortable_by_mouse_and_keyboard_and_searchable(browser_session):
    tab, _, console_messages = browser_session
    table = tab.get_by_role("region", name="Metrics by case")
    button = table.get_by_role("button", name="HD95")
    button.click()
    *ascending_values, last_value = read_column(table, 4)
    assert last_value == "–"
    assert ascending_values == sorted(ascending_values, key=float)
    assert ascending_values != sorted(ascending_values)
    button.press("Enter")
    assert read_column(table, 4) == [*ascending_values[::-1], "–"]
    assert "HD95" in table.locator("[aria-sort=descending]").inner_text()
    for key in ["Shift+Tab"] * 3 + ["Space"]:
        tab.keyboard.press(key)
    assert read_column(table, 1) == [f"case{index // 3:04d}" for index in range(90)]
    tab.get_by_role("searchbox").fill("liver 0007")
    assert (read_column(table, 1), read_column(table, 2)) == (["case0007"], ["Liver"])
    tab.get_by_role("searchbox").fill("")
    assert not console_messages


def test_page_is_self_contained_with_valid_images_and_links(browser_session):
    tab, requests, console_messages = browser_session
    assert [url for url in requests if not url.startswith("data:")] == [tab.url]
    assert not console_messages
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [1152] * 3
    assert tab.evaluate("[...document.links].filter(link => !document.querySelector(link.hash)).length") == 0


@pytest.mark.parametrize(("width", "media"), [(1366, "screen"), (360, "screen"), (690, "print")])
def test_layout_does_not_overflow(browser_session, width, media):
    """At phone width, a table may scroll within its container."""
    tab, _, _ = browser_session
    tab.set_viewport_size({"width": width, "height": 768})
    tab.emulate_media(media=media)
    containers = "html" if width < 600 else "html, .scroll"
    script = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).map(node => node.ariaLabel)"
    overflowing_containers = tab.locator(containers).evaluate_all(script)
    tab.emulate_media(media="screen")
    assert overflowing_containers == []


@pytest.mark.parametrize("width", [360, 768, 1366])
def test_chart_text_is_legible(browser_session, width):
    tab, _, _ = browser_session
    tab.set_viewport_size({"width": width, "height": 768})
    script = "nodes => nodes.map(node => parseFloat(getComputedStyle(node).fontSize) * node.getScreenCTM().a)"
    font_sizes_px = tab.locator("svg text").evaluate_all(script)
    assert min(font_sizes_px) >= 9
    assert max(font_sizes_px) <= 18
