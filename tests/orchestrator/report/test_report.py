"""Tests the report in a real Chromium."""

import csv
import json
import shutil

import pytest

from support.past import likelihoods, marks, remember, remember_choices, take, write_results
from support.races import scripted_run
from support.user import User

HOSTILE = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"><!--"
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, "--no-first-run"])
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Gives what opens an address. The test fails if a page has a fault, or asks for anything."""
    faults = []

    def open_page(address, width=1300, height=4000, **settings):
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **settings)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or faults.append(request.url))
        page.goto(address)
        page.wait_for_selector("nav a")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Gives a user with a report of two runs, which coincide on the task `zero`, and its address."""
    user = User(tmp_path_factory.mktemp("runs"), None)
    for model, skill in (("=base", 0.3), ("new", 0.5)):
        for step in (1, 2, 3):
            tasks = {"pick_a": likelihoods(skill * step, seed=step, noise=1), "pick_b": likelihoods(skill, count=40)}
            remember_choices(user, f"/runs/{model}/step_{step}", tasks)
            remember(user, f"/runs/{model}/step_{step}", {"zero": marks(0, 40)})
    user.call("suite", "core", "-t", "pick_a,pick_b")
    user.call("report", "--tokens-per-step", "1k")
    return user, (user.folder / "report.html").as_uri()


def traces(page, title, section="curves"):
    chart = page.locator(f"#{section} .card:has(h3:text-is('{title}')) .chart:has(.main-svg)")
    return chart.evaluate("chart => chart.data")


def titles(page, section="curves"):
    return page.locator(f"#{section} .head h3").all_inner_texts()


def add_needles(user):
    """At 1k the needles at the prompt's start are found, and those at its end are not."""
    results = {"results": {"niah_single_1": {"1024,none": 0.5, "1024_stderr,none": 0.5, "2048,none": -1}}}
    path = write_results(
        user.folder / "ruler", "/runs/code/step_2", {"niah_single_1": [1, 0]}, metric="1024", **results
    )
    samples = next(path.parent.glob("samples_*"))
    rows = [json.loads(line) for line in samples.read_text().splitlines()]
    for row, text in zip(rows, ("42" + " hay" * 50, "hay " * 50 + "42"), strict=True):
        row["doc"] = {"input": text, "outputs": ["42"]}
    samples.write_text("\n".join(map(json.dumps, rows)))
    take(user, path)


def test_report_opens_offline_with_every_part_and_runs_no_models_script(returning, open_page):
    user = returning
    remember(user, "/runs/code/step_1", {"sums": marks(3, 3)})
    remember(user, "/runs/code/step_2", {"sums": marks(1, 5)}, answer=HOSTILE)
    remember(user, "/runs/<img src=x onerror=alert(1)>", {"sums": marks(2, 4)})
    add_needles(user)
    user.call("report")
    page = open_page((user.folder / "report.html").as_uri())
    scores = user.query("scores", "-t", "exam")
    band, curve = traces(page, "exam")
    assert curve["x"] == [20, 100] and curve["y"] == pytest.approx([row["value"] for row in scores])
    assert band["y"][0] == pytest.approx(scores[0]["high"])
    assert f"{scores[1]['value']:.4f}" in page.locator("#table tr:has-text('math@100')").inner_text()
    assert traces(page, "Tasks by length", "ruler")[0]["z"] == [[0.5]]
    assert traces(page, "niah_single_1", "ruler")[0]["z"] == [[1], [None], [None], [None], [0]]
    assert "null" not in page.locator("#ruler").inner_text()
    assert {trace["name"]: trace["x"][0] for trace in traces(page, "1 run", "time")}["computing"] > 0

    assert page.locator("#flips .samples .card").count() == 2
    assert f"{HOSTILE} 0" in page.locator("#flips .samples").inner_text()
    page.select_option("#flips select", index=1)
    assert "math@20" in page.locator("#flips .samples").inner_text()
    page.fill("#search", "judge")
    assert titles(page) == ["judge"]
    assert "1-shot" in page.locator("#settings").inner_text() and "hf float32" in page.locator("#settings").inner_text()
    assert (page.title(), page.locator("img").count()) == ("evalsweep report", 0)


def test_switches_show_what_the_queries_give_and_the_address_holds_the_view(runs, open_page):
    user, address = runs
    page = open_page(address)
    page.select_option("#metric", "answer_bpb")
    page.select_option("#x", "tokens")
    page.fill("#range", "2k:")
    page.select_option("#theme", "dark")
    page.click("#table th button:has-text('pick_a')")
    page.select_option("#flips select", index=1)
    expected = user.query("scores", "-m", "new", "-t", "core", "--metric", "answer_bpb", "--steps", "2:")
    compared = user.query("compare", "=base", "new", "--along", "step", "-t", "core", "--metric", "answer_bpb")
    shared = open_page(page.url)
    for view in (page, shared):
        curve = traces(view, "core")[-1]
        assert (curve["x"], curve["y"]) == ([2000, 3000], pytest.approx([row["value"] for row in expected]))
        band, difference = traces(view, "core", "differences")
        assert difference["y"] == pytest.approx([row["difference"] for row in compared[1:]])
        assert band["y"][:2] == pytest.approx([row["high"] for row in compared[1:]])
        assert view.locator("#differences .verdict span").first.inner_text() == "better"
    assert shared.locator("body").inner_text() == page.locator("body").inner_text()
    assert shared.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 30)"
    assert titles(open_page(f"{address}#x=no&metric=no&hide=%5B&page=9&filter=[9-0],zero&section=no")) == ["zero"]


def test_one_filter_applies_to_every_section_and_says_when_nothing_matches(runs, open_page):
    page = open_page(runs[1])
    page.fill("#search", "pick_[!a], zer?")
    assert titles(page) == titles(page, "differences") == ["pick_b", "zero"]
    for section in ("table", "flips", "settings"):
        text = page.locator(f"#{section}").inner_text()
        assert "pick_b" in text and "pick_a" not in text
    page.fill("#search", "zero,new,nope")
    assert "base" not in page.locator("#table").inner_text() and "matches nope" in page.inner_text("#unmatched")
    page.fill("#search", "nope")
    for section in ("curves", "differences", "table", "flips", "settings"):
        assert "Nothing here matches the filter “nope”" in page.locator(f"#{section}").inner_text()


def test_back_shows_the_comparison_that_its_selector_names_from_its_first_sample(runs, open_page):
    user, address = runs
    page = open_page(address, height=700)
    page.evaluate("document.querySelector('#flips .samples').scrollTop = 500")
    page.select_option("#flips select", index=1)
    assert page.evaluate("document.querySelector('#flips .samples').scrollTop") == 0
    chosen, figures = page.input_value("#flips select"), page.inner_text("#flips .content")
    (user.folder / "other.html").write_text("<p>Elsewhere")
    page.goto((user.folder / "other.html").as_uri())
    page.go_back()
    page.wait_for_selector("#flips .card")
    assert (page.input_value("#flips select"), page.inner_text("#flips .content")) == (chosen, figures)
    page.go_back()
    page.wait_for_selector("#flips .samples :text('base@3')")
    assert page.input_value("#flips select").startswith("=base@2")


def test_chart_is_saved_with_its_title_and_legend_and_the_table_as_text(runs, open_page):
    def saved(button):
        with page.expect_download() as download:
            page.click(button)
        return download.value.path().read_bytes()

    page = open_page(f"{runs[1]}#filter=pick_a")
    picture = saved("[aria-label='Save pick_a as SVG']").decode()
    assert all(f">{text}<" in picture for text in ("pick_a", "acc", "new (imported hf)", "step"))
    assert saved("[aria-label='Save pick_a as PNG']").startswith(b"\x89PNG")
    first, *rest = csv.DictReader(saved("#table .save button").decode("utf-8-sig").splitlines())
    expected = runs[0].query("scores", "-t", "pick_a")[0]["value"]
    assert (first["checkpoint"], len(rest)) == ("'=base@1 (imported hf)", 5)
    assert float(first["pick_a (acc)"]) == pytest.approx(expected)


def test_points_that_coincide_show_every_run_and_no_band_goes_below_0(runs, open_page):
    page = open_page(f"{runs[1]}#filter=zero")
    band, one, _, other = traces(page, "zero")
    assert min(band["y"]) == 0 and one["marker"]["symbol"] != other["marker"]["symbol"]
    page.hover("#curves .chart")
    page.wait_for_selector("#curves .hoverlayer :text('new@2')")
    assert "base@2" in page.text_content("#curves .hoverlayer")


def test_keyboard_sorts_picks_and_keeps_its_place(runs, open_page):
    page = open_page(runs[1])
    for button in ("#table th button:has-text('core')", "#flips th button:has-text('zero')"):
        page.focus(button)
        page.keyboard.press("Enter")
        assert page.locator(f"{button}:focus").count() == 1
    assert page.inner_text("#table tbody th").startswith("new@3") and "zero:" in page.inner_text("#flips .samples")


def test_phone_has_no_header_over_its_sections_and_no_chart_that_zooms(runs, open_page):
    page = open_page(runs[1], width=360, height=700, is_mobile=True, has_touch=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    layout = page.locator("#curves .chart:has(.main-svg)").first.evaluate("chart => chart.layout")
    assert layout["dragmode"] is False and layout["xaxis"]["fixedrange"]
    page.tap("nav a:text('Flipped samples')")
    select, header = (page.locator(part).bounding_box() for part in ("#flips select", "header"))
    assert header["y"] + header["height"] < 0 < select["y"] < 100


def test_print_has_every_chart_and_is_light(runs, open_page):
    page = open_page(f"{runs[1]}#theme=dark", height=400)
    assert page.locator(".chart:not(:has(.main-svg))").count() > 0
    page.pdf()
    assert page.locator(".chart:not(:has(.main-svg))").count() == 0
    page.emulate_media(media="print")
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(28, 36, 48)"


def test_past_race_is_shown_with_its_verdict(user, model, open_page):
    user.call("race", *scripted_run(user.folder, model, [0.2, 0.8], 100))
    user.call("report")
    page = open_page((user.folder / "report.html").as_uri())
    assert "math@1 is the best of 2 on quiz" in page.inner_text("#searches")
    assert traces(page, "race on quiz", "searches")[0]["x"][1] == pytest.approx(user.query("best")[0]["value"])
