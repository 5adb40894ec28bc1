"""The manual's links and paths lead somewhere, and its toy engine works."""

import re

import pytest

from evalsweep.tasks.requests import Request, Sampling
from support.direct import Collector, ask
from support.user import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_path_of_the_source_exists(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    for path in re.findall(r"`((?:orchestrator|workers|tasks|tests|infra|benchmarks)/[\w/.]*)`", text):
        assert (ROOT / path).exists() or path == "orchestrator/cli/models.py", path  # A reader writes that one.


def test_contributors_toy_engine_answers_each_kind_of_request():
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "contributing.md").read_text(), re.DOTALL)[1]
    exec(source, module := {})
    requests = [Request("loglikelihood", "a", " bc"), Request("generate_until", "Say 42", sampling=Sampling(4))]
    choice, answer = ask(module["Toy"](None, None, sink := Collector()), sink, requests)
    assert (choice.logprob, answer.text) == (-3, "42")
