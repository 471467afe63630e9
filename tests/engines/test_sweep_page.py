"""The page of `samerun show SWEEP --html`, as a real browser draws it."""

import math
import shlex
from pathlib import Path

import pytest

from samerun._cli import main
from samerun._sweep.log import DecisionLog, Origin, trial_folder
from samerun._sweep.options import Options
from samerun._sweep.state import Decision, Result

from journals import write_run

pytestmark = pytest.mark.engines

MARKUP = "\"'></svg></style><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
# Each trial's `lr`, `act` and `wd`, and its values after 10, 20 and 30 steps.
TRIALS = [
    ("0.01", "relu", "0.2", [5, 3, 1]),
    ("0.001", "gelu", "0.4", [6, 4, 2]),
    ("0.1", "gelu", "0.6", [4]),
    ("1.0", MARKUP, "0.8", [1e20]),
    ("0.1", "relu", "0.2", [math.nan]),
    ("1.0", "gelu", "0.2", []),
]


def start(param, metric, trials, *, maximize=False):
    (folder := Path("<img src=x>")).mkdir()
    options = Options(param, metric, maximize, "asha", trials, 10, 30, command=("t.py", MARKUP))
    log = DecisionLog.create(folder, options, Origin("1", MARKUP, "", ""))
    log.take_over(lambda: None)
    return log


@pytest.fixture
def show(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, requests = browser.new_page(offline=True), []
    page.on("request", lambda request: requests.append(request.url))

    def opened(log):
        assert main(["show", str(log.folder), "--html", "page.html"]) == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield opened
    page.close()
    assert requests == [(tmp_path / "page.html").as_uri()]


def played(sign=1):
    param = "lr=log:1e-3:1", f"act=relu,gelu,{MARKUP}", "wd=log:0.2:0.8"
    log = start(param, MARKUP, len(TRIALS), maximize=sign < 0)
    for number, (lr, act, wd, values) in enumerate(TRIALS):
        logged = {10 * index + 9: {MARKUP: sign * value} for index, value in enumerate(values)}
        write_run(trial_folder(log.folder, number), [1.0] * 10 * len(values), logged=logged)
        for rung, value in enumerate(values[::2] or [math.nan]):
            log.issue(Decision(number, rung, {"lr": lr, "act": act, "wd": wd}))
            log.tell(Result(10 + 20 * rung, sign * value, error="" if values else MARKUP))
    return log


def box(locator):
    return locator.evaluate(
        "e => { const b = e.getBoundingClientRect(); return [b.left, b.top, b.right, b.bottom] }"
    )


def middle(locator):
    left, top, right, bottom = box(locator)
    return [(left + right) / 2, (top + bottom) / 2]


def shape(chart, number, kind="circle"):
    return chart.locator("g", has_text=f"Trial {number},").locator(kind)


def at(chart, x, y):
    """Return the place that the labels of the two axes give."""
    left = middle(chart.locator(".step").get_by_text(str(x), exact=True))[0]
    top = middle(chart.locator(".value").get_by_text(str(y), exact=True))[1]
    return pytest.approx([left, top], abs=3)


@pytest.mark.parametrize("sign", [1, -1])
def test_curves_and_points_lie_where_the_axes_say(show, sign):
    curves, lr, act, wd = show(played(sign)).locator("svg").all()
    left, top, right, bottom = box(shape(curves, 0, "path"))
    first, last = (top, bottom)[::sign]
    assert [[left, first], [right, last]] == [at(curves, 10, sign * 5), at(curves, 30, sign)]
    assert bottom - top > 100
    assert middle(shape(curves, 3)) == at(curves, 10, "off scale")
    assert middle(shape(curves, 4)) == at(curves, 10, "no value")
    for number, (*texts, values) in enumerate(TRIALS[:3]):
        for chart, text in zip((lr, act, wd), texts, strict=True):
            assert middle(shape(chart, number)) == at(chart, text, sign * values[-1])
    assert middle(shape(lr, 3)) == at(lr, 1, "off scale")
    assert middle(shape(lr, 4, "path")) == at(lr, 0.1, "no value")
    assert middle(shape(lr, 5, "path")) == at(lr, 1, "no value")
    lefts = [middle(shape(lr, number))[0] for number in (1, 0, 2)]
    assert lefts[1] - lefts[0] == pytest.approx(lefts[2] - lefts[1], abs=1)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_winner_and_each_rung_have_the_colour_that_the_key_gives(show, scheme):
    page = show(played())
    page.emulate_media(color_scheme=scheme)
    key = page.locator("span.trial").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
    dots = [shape(page.locator("svg").nth(1), number) for number in (2, 1, 0)]
    assert [dot.evaluate("e => getComputedStyle(e).fill") for dot in dots] == key
    assert len(set(key)) == 3


def test_names_values_and_errors_stay_text(show):
    page = show(played())
    assert page.locator("img, script").count() == 0
    assert page.locator("figcaption").all_inner_texts()[::2] == [MARKUP, f"{MARKUP} against act"]
    assert page.locator("th").nth(3).inner_text() == MARKUP
    assert page.locator("tr").nth(4).locator("td").all_inner_texts()[::5] == ["3", MARKUP]
    assert f"act={MARKUP}" in shape(page.locator("svg").last, 3, "title").text_content()
    assert page.locator(".problem").inner_text().startswith(f"Trial 5 failed: {MARKUP} (<img")
    command = shlex.split(page.locator("code").inner_text())
    assert command[-5:] == ["t.py", MARKUP, "--lr=0.01", "--act=relu", "--wd=0.2"]


def test_a_lost_journal_leaves_the_results_at_the_rungs(show):
    log = played()
    (trial_folder(log.folder, 0) / "journal.jsonl").write_text("damaged\n")
    (trial_folder(log.folder, 1) / "journal.jsonl").unlink()
    page = show(log)
    assert "missing or damaged for 2 trials, such as trial 0" in page.locator("main").inner_text()
    curves = page.locator("svg").first
    assert middle(shape(curves, 1)) == at(curves, 30, 2)


def test_a_thousand_trials_make_a_small_page(show):
    log, logged = start(("lr=0:1",), "val", 1000), {n: {"val": 9 / (n + 1)} for n in range(200)}
    journal = write_run("long", [1.0] * 200, logged=logged) / "journal.jsonl"
    for number in range(1000):
        trial_folder(log.folder, number).mkdir(parents=True)
        (trial_folder(log.folder, number) / journal.name).hardlink_to(journal)
        log.issue(Decision(number, 1, {"lr": str(number / 1000)}))
        log.tell(Result(200, 0.01 + (number - 700) ** 2 / 1e6))
    page = show(log)
    assert Path("page.html").stat().st_size < 1_500_000
    assert page.locator(".line").count() == 1000
    assert page.locator("svg").first.locator("g").last.text_content().startswith("Trial 700,")
    assert box(page.locator("svg").last)[3] < 1600
