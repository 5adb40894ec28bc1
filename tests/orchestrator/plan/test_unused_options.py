"""An option that has no effect says so, and no row claims it."""

import pytest

from evalsweep.orchestrator.scoring.scorer import unexpected_reasoning
from evalsweep.tasks.requests import Request, Response, Sampling
from evalsweep.tasks.samples import Sample
from support import tiny
from support.direct import Asked
from support.user import DEFINITIONS, scripted

SWITCHED = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
NO_SYSTEM = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize(
    ("task", "template", "options", "flags"),
    [
        ("choose", tiny.TEMPLATE, {"gen": {"temperature": 1}, "repeats": 4, "seed": 1}, "--gen --repeats --seed"),
        ("read", tiny.TEMPLATE, {"fewshot": 2, "chat": True, "system": "Hi"}, "--fewshot --chat --system"),
        ("write", tiny.TEMPLATE, {"gen": {"top_p": 0.5}, "seed": 1}, "--seed --gen top_p"),
        ("write", tiny.TEMPLATE, {"think": True}, "--think"),
        ("write", SWITCHED, {"think": False}, "--no-think"),
        ("write", NO_SYSTEM, {"chat": True, "system": "Hi"}, "--system"),
        ("write", SWITCHED, {"think": True, "system": "Hi", "fewshot": 1, "gen": {"temperature": 1}, "seed": 1}, ""),
    ],
    ids=range(7),
)
def test_option_without_effect_is_found(mirror, task, template, options, flags):
    (tokenizer := tiny.build_tokenizer()).chat_template = template
    rendered = Asked(task, tokenizer, mirror, include=[DEFINITIONS], limit=1, **options).rendered
    assert " ".join(rendered.unused) == flags
    claimed = {name for name, value in rendered.options.items() if value is not None}
    assert not claimed & {flag.removeprefix("--").removeprefix("no-") for flag in rendered.unused if " " not in flag}


def test_every_run_says_so_and_models_still_line_up(user, model):
    tiny.copy(model, user.folder / "plain")
    (tiny.copy(model, user.folder / "switched") / "chat_template.jinja").write_text(SWITCHED)
    arguments = ["-c", "plain", "-c", "switched", "-t", "choose", "--chat", "--no-think", "--answers", "text"]
    arguments += ["--base", model, "--engine-arg", "add_bos_token=true", *scripted()]
    for _ in range(2):
        said = user.call("run", *user.data, *arguments).stderr
        assert "--no-think has no effect on choose for plain: the chat template has no switch" in said
        assert all(f"{flag} has no effect" in said for flag in ("--answers", "--base", "add_bos_token"))
    plain, switched = user.query("scores", "--metric", "acc")
    assert plain["options"] | {"think": False} == switched["options"] != plain["options"]
    assert plain["variant"] == switched["variant"]
    user.call("compare", "plain", "switched", "--fail-on-regression", "--margin", 1)


def test_reasoning_that_was_not_expected_is_pointed_out_with_the_flags_for_it():
    def caveat(sampling, text):
        sample = Sample(0, "", "", (Request("generate_until", "?", sampling=sampling),))
        return unexpected_reasoning("sums", [sample], [[Response("", text)]])

    usual = Sampling(9, think_start="<think>", think_end="</think>")
    assert "--think-start '<think>' --think-end '</think>'" in caveat(Sampling(9), "\n<think>")
    assert "--think-end '[/THINK]'" in caveat(usual, "[THINK]a[/THINK]b")
    assert "ends its reasoning with </think>" in caveat(usual, "<think>a<end>b")
    assert not any(caveat(usual, text) for text in ("<think>a</think>b", "<b>4</b>"))
