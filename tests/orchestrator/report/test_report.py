"""Tests the report in a real Chromium."""

import json
import shutil

import pytest

from support.past import marks, remember, take, write_results

HOSTILE = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"><!--"
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, "--no-first-run"])
        page = browser.new_page(viewport={"width": 1300, "height": 4000}, offline=True)
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: page.faults.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: request.url.endswith("report.html") or page.faults.append(request.url))
        yield page
        browser.close()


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


def test_report_opens_offline_with_every_part_and_runs_no_models_script(returning, page):
    user = returning
    remember(user, "/runs/code/step_1", {"sums": marks(3, 3)})
    remember(user, "/runs/code/step_2", {"sums": marks(1, 5)}, answer=HOSTILE)
    remember(user, "/runs/<img src=x onerror=alert(1)>", {"sums": marks(2, 4)})
    add_needles(user)
    user.call("report")
    page.goto((user.folder / "report.html").as_uri())
    page.wait_for_selector("#time .main-svg")

    def traces(title, section="curves"):
        return page.locator(f"#{section} .card:has(h3:text-is('{title}')) .chart").evaluate("chart => chart.data")

    scores = user.query("scores", "-t", "exam")
    band, curve = traces("exam")
    assert curve["x"] == [20, 100] and curve["y"] == pytest.approx([row["value"] for row in scores])
    assert band["y"][0] == pytest.approx(scores[0]["value"] + 1.96 * scores[0]["stderr"])
    assert f"{scores[1]['value']:.4f}" in page.locator("#table tr:has-text('math@100')").inner_text()
    assert traces("Tasks by length", "ruler")[0]["z"] == [[0.5]]
    assert traces("niah_single_1", "ruler")[0]["z"] == [[1], [None], [None], [None], [0]]
    assert "null" not in page.locator("#ruler").inner_text()
    assert {trace["name"]: trace["x"][0] for trace in traces("1 run", "time")}["computing"] > 0

    assert page.locator("#flips .samples .card").count() == 2
    assert f"{HOSTILE} 0" in page.locator("#flips .samples").inner_text()
    page.select_option("#flips select", index=1)
    assert "math@20" in page.locator("#flips .samples").inner_text()
    page.fill("#search", "judge")
    assert page.locator("#curves h3").all_inner_texts() == ["judge"]
    assert (page.title(), page.locator("img").count(), page.faults) == ("evalsweep report", 0, [])
