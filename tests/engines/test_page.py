"""The page of `samerun show --html`, as a real browser draws it."""

import io
import math

import numpy as np
import pytest
from PIL import Image

from samerun._cli import main

from journals import write_run

pytestmark = pytest.mark.engines

MARKUP = "\"'></svg></style><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
FOLDER = "<img src=x onerror=alert(3)>"


@pytest.fixture(params=["light", "dark"])
def page(request, browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noisy = [2 + step % 2 for step in range(4000)]
    noisy[3000] = 9
    write_run("long", noisy, ranks={0: 2, 1000: 8}, arguments=[])
    falling = [8 - step / 50 for step in range(300)] + [math.nan]
    logged = {100: {MARKUP: 0.5}}
    write_run(FOLDER, falling, logged=logged, arguments=[f"--x={MARKUP}"], parent=MARKUP)
    assert main(["show", "long", FOLDER, "--html", "page.html"]) == 0
    page, requests = browser.new_page(offline=True, color_scheme=request.param), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(uri := (tmp_path / "page.html").as_uri())
    yield page
    page.close()
    assert requests == [uri]


def box(locator):
    """Return a shape's left, top, right and bottom on the screen, without its stroke."""
    return locator.evaluate(
        "e => { const b = e.getBoundingClientRect(); return [b.left, b.top, b.right, b.bottom] }"
    )


def test_the_curves_lie_where_the_axes_say(page):
    chart, lanes = page.locator("svg").nth(0), page.locator("svg").nth(1)

    def x(step):
        left, _, right, _ = box(chart.get_by_text(f"{step:,}", exact=True))
        return pytest.approx((left + right) / 2, abs=3)

    def y(value):
        _, top, _, bottom = box(chart.get_by_text(str(value), exact=True))
        return pytest.approx((top + bottom) / 2, abs=3)

    assert box(chart.locator(".r0 .band")) == [x(0), y(9), x(4000), y(2)]
    left, top, _, bottom = box(chart.locator(".r1 .line"))
    assert [left, top, bottom] == [x(0), y(8), y(2)]
    spike = chart.locator("circle", has_text="step 3000: 9")
    left, top, right, bottom = box(spike)
    assert [(left + right) / 2, (top + bottom) / 2] == [x(3000), y(9)]
    spike.hover()
    assert spike.evaluate("e => getComputedStyle(e).opacity") == "1"
    assert box(chart.locator(".restart"))[0] == box(lanes.locator(".restart"))[0] == x(1000)
    assert box(lanes.locator("rect", has_text="8 ranks"))[::2] == [x(1000), x(4000)]
    assert lanes.locator(".ranks").all_text_contents() == ["2 ranks", "8 ranks", "1 rank"]
    assert chart.locator(".not-finite").text_content() == "step 300: nan"

    def coloured_pixels():
        pixels = np.asarray(Image.open(io.BytesIO(chart.screenshot())).convert("RGB"), int)
        lead = pixels[..., 2] - pixels[..., 0]  # The first run is blue, and the second red.
        return (lead > 80).sum() > 500, (lead < -80).sum() > 100

    assert coloured_pixels() == (True, True)
    page.get_by_label("long", exact=True).uncheck()
    assert coloured_pixels() == (False, True)


def test_names_and_arguments_stay_text(page):
    assert page.locator("img, script").count() == 0
    assert page.locator("figcaption").all_inner_texts() == ["loss", "Ranks and restarts", MARKUP]
    assert page.locator("svg").last.get_attribute("aria-label") == MARKUP
    assert page.locator("svg").last.locator("circle").is_visible()
    assert MARKUP in page.locator("th").all_inner_texts()
    row = page.locator("tr").last.locator("td").all_inner_texts()
    assert (row[0], row[-1]) == (FOLDER, MARKUP)
    assert MARKUP[2:] in row[4]
    page.locator("summary").last.click()
    assert f"branched from {MARKUP}" in page.locator("dl").last.inner_text()
