"""Reasoning models: our own tasks, repeats, and thinking. The GPQA and AIME rows are invented."""

import itertools
import json
import math
import statistics

import pytest

from evalsweep.tasks import reasoning
from evalsweep.tasks.builtin import gpqa, maths
from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.repeats import NO_ANSWER, majority, pass_at
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.decoding import Answer
from evalsweep.workers.encoding import Span, fit
from support import tiny
from support.direct import Asked
from support.user import DEFINITIONS, User

SAMPLED = {"temperature": 0.7}
SWITCHED = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENING = tiny.TEMPLATE + "{# </think> #}<think>\n"


def write_rows(mirror, place, rows):
    (mirror / place).parent.mkdir(parents=True, exist_ok=True)
    (mirror / place).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def invented(tmp_path_factory):
    mirror = tiny.write_sums(tmp_path_factory.mktemp("invented"))
    wrong = {f"Incorrect Answer {n}": f"wrong {n} " for n in (1, 2, 3)}
    rows = [{"Question": f"Riddle {n}?", "Correct Answer": " right", **wrong} for n in range(40)]
    write_rows(mirror, "Idavidrein/gpqa/gpqa_diamond/train.jsonl", rows[20:])
    write_rows(mirror, "Idavidrein/gpqa/gpqa_main/train.jsonl", rows)
    write_rows(
        mirror, "Maxwell-Jia/AIME_2024/default/train.jsonl", [{"Problem": f"{n}+0?", "Answer": n} for n in (7, 8)]
    )
    write_rows(
        mirror, "math-ai/aime25/default/test.jsonl", [{"problem": f"{n}+0?", "answer": f"0{n}"} for n in (70, 80)]
    )
    return mirror


def tokenizer(template=tiny.TEMPLATE):
    built = tiny.build_tokenizer()
    built.chat_template = template
    return built


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So it is the second.\nAnswer: B", "B"),
        ("Answer: B\nBecause D is wrong", "B"),
        ("Answer: B, and D is wrong.", "B"),
        ("Answer: A\nWait, no.\n**Final Answer:** (C)", "C"),
        ("The correct answer is **option D**.", "D"),
        ("the answer is $\\boxed{\\text{A}}$", "A"),
        ("answer: c", "C"),
        ("The answer is A because of the spin.", "A"),
        ("Answer: D. Answer C is tempting.", "D"),
        ("Answer: B\n\nIf the field were reversed, the answer would be D.", "B"),
        ("Answer: C\n\nA common wrong answer is B, because of the sign.", "C"),
        ("So the answer would be D.", "D"),
        ("The answer is A. Wait.\n\n### Final Answer\n\n> **C**", "C"),
        ("**Answer:** \u2705 <C>", "C"),
        ("Option C is correct.", "C"),
        ("Answer: A 10^-4 eV", "A"),
        ("(B) the second", "B"),
        (" C.", "C"),
        ("Cannot say.", None),
        ("Answer: Cannot say.", None),
        ("Answer: A molecule of water", None),
        ("The answer is a bit unclear. D is wrong.", None),
        ("Answer: D-glucose", None),
        ("Answer: A\nIn truth the answer is B or C.", None),
        ("The answer is not B.", None),
        ('End with "Answer: X"', None),
        ("", None),
    ],
)
def test_choice_is_the_one_stated_last(text, expected):
    assert gpqa.stated(text) == (expected or NO_ANSWER)


@pytest.mark.parametrize(
    ("text", "right", "marks"),
    [
        (r"First \boxed{3}, no: $\boxed{\dfrac{1}{2}}$.", "0.5", (1, 0)),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", (1, 0)),
        (r"\boxed{7} in \boxed{}", "007", (1, 0)),
        ("The final answer is $x^2 + 1$.", "1+x^2", (1, 0)),
        (r"\boxed{13}. Check: 12", "12", (0, 0)),
        (r"So $x = \boxed{1}$ and $x = \boxed{-2}$.", "1,-2", (1, 0)),
        (r"\boxed{\mathbf{012}}", "12", (1, 0)),
        (r"Answer: 2\sqrt{3}", r"2\sqrt{3}", (1, 0)),
        (r"Answer: 2\sqrt{3}", "2", (0, 0)),
        ("The answer is 10. Wait, no, the answer is **12.5** metres.", "12.5", (1, 0)),
        ("The answer is:\n\\[\n5\n\\]", "5", (1, 0)),
        ("The answer is not 3.", "3", (0, 1)),
        ("We get 5, then 12", "12", (0, 1)),
        (r"\boxed{12}, or rather \boxed{\frac{1", "12", (0, 1)),
        ("The answer is unclear.", "12", (0, 1)),
    ],
)
def test_mathematical_answer_is_the_one_stated_last(text, right, marks):
    assert tuple(maths.mark({"answer": right}, [maths.stated(text)]).values()) == marks


def test_math500_accepts_its_own_solutions_and_not_their_neighbours(shared_data):
    rows = map(json.loads, (shared_data / "HuggingFaceH4/MATH-500/default/test.jsonl").read_text().splitlines())
    solutions = [[row["solution"]] for row in rows][:150]
    asked = Asked("math500", tokenizer(), shared_data, limit=150)
    assert asked.score(*solutions)["acc"].value == 1
    assert asked.score(*solutions[1:], solutions[0])["acc"].value < 0.03


def test_gpqa_is_shuffled_by_the_question_alone_and_prefers_the_chat_template(invented):
    diamond = Asked("lighteval|gpqa:diamond|0", tokenizer(), invented, prompt_seeds=(1, 2, 3, 4))
    main = Asked("gpqa:main|0", tokenizer(None), invented)
    docs = [json.loads(sample.doc) for sample in main.samples]
    assert [json.loads(sample.doc) for sample in diamond.samples] == docs[20:]
    assert "".join(doc["answer"] for doc in docs[:12]) == "DDBAACABCACA", "stored responses depend on this order"
    assert all(f"({doc['answer']}) right\n" in doc["prompt"] for doc in docs)
    assert diamond.samples[0].requests[0].prompt.startswith("<s>[user] Riddle 20?")
    assert (diamond.task.name, main.samples[0].requests[0].prompt) == ("gpqa:diamond", docs[0]["prompt"])
    scores = diamond.score(*([f"Answer: {doc['answer']}"] for doc in docs[20:35]), *[["Hm..."]] * 5)
    assert {name: score.value for name, score in scores.items()} == {
        "acc": 0.75,
        "no_answer": 0.25,
        "length_capped": 0.25,
    }


def test_names_that_lm_eval_also_has_are_ours_unless_asked_otherwise():
    catalog = Catalog()
    assert catalog.resolve("aime24")[0].setting("prefers_chat")
    assert not catalog.resolve("lm-eval|aime24")[0].setting("prefers_chat")
    assert not any(task.setting("prefers_chat") for task in catalog.resolve("math_word_problems"))


def test_pass_at_k_is_the_share_of_draws_with_a_right_answer():
    for right, k in itertools.product(([0] * 6, [1, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 0]), range(1, 7)):
        assert pass_at(k, right) == pytest.approx(statistics.mean(map(any, itertools.combinations(right, k))))


def test_vote_leaves_out_missing_answers_and_splits_a_tie():
    assert majority([NO_ANSWER, NO_ANSWER, "A"], [0, 0, 1], str.__eq__) == 1
    assert majority(["A", "B", "B", "A", "C"], [1, 0, 0, 1, 0], str.__eq__) == 0.5
    assert majority([NO_ANSWER], [0], str.__eq__) == 0


@pytest.mark.parametrize("name", ["aime24", "aime25"])
def test_repeats_give_a_mean_pass_at_k_and_a_vote_with_errors_over_questions(invented, name):
    asked = Asked(name, tokenizer(), invented, repeats=4, gen=SAMPLED)
    first, second = (int(json.loads(sample.doc)["answer"]) for sample in asked.samples)
    scores = asked.score(
        [rf"\boxed{{{answer}}}" for answer in (first, f"{first}.0", 1, 2)],
        [rf"\boxed{{{second}}}", r"\boxed{0.5}", r"\boxed{\frac12}", "Hm..."],
    )
    expected = {"acc": 3 / 8, "no_answer": 1 / 8, "maj@4": 0.5, "pass@1": 3 / 8, "pass@2": 2 / 3, "pass@4": 1}
    assert {name: score.value for name, score in scores.items()} == pytest.approx(expected | {"length_capped": 1 / 8})
    assert (scores["acc"].n, scores["acc"].stderr) == (2, pytest.approx(statistics.stdev([0.5, 0.25]) / math.sqrt(2)))


def test_answers_that_the_metric_takes_for_equal_vote_together(shared_data):
    asked = Asked("gsm8k", tokenizer(), shared_data, repeats=5, gen=SAMPLED, limit=1, fewshot=0)
    assert asked.score(["18", "$18", "18.", "20", "20"])["maj@5", "flexible-extract"].value == 1


def test_repeats_of_a_greedy_answer_are_refused(invented):
    with pytest.raises(InputError, match="--gen temperature"):
        Asked("aime24", tokenizer(), invented, repeats=2)


@pytest.mark.parametrize(
    ("start", "written", "kept", "scored"),
    [
        ("<think>", "\n<think>a\n\nb</think>\n\n4\n5", "\n<think>a\n\nb</think>\n\n4", "4"),
        ("", "a\nb</think> 4\n5", "a\nb</think> 4", "4"),
        ("<think>", "<then 4\n5", "<then 4", "<then 4"),
        ("<think>", "<think>a\n4", "<think>a\n4", ""),
        ("", "a\n4", "a\n4", ""),
    ],
    ids=["opened by the model", "opened by the template", "no reasoning", "unclosed", "unclosed, and opened before"],
)
def test_stop_strings_and_scoring_apply_after_the_reasoning(start, written, kept, scored):
    plain, sampling = tokenizer(), Sampling(99, ("\n",), think_end="</think>", think_start=start)
    answer = Answer(plain, [0], sampling, {1})
    for token in (*plain.encode(written, add_special_tokens=False), 1):
        if not answer.finish_reason:
            answer.push(token)
    assert (answer.text, sampling.answer(answer.text)) == (kept, scored)


def test_reasoning_that_the_template_opens_is_found_and_not_scored(invented):
    asked = Asked("aime24", tokenizer(OPENING), invented)
    scores = asked.score([r"\boxed{1}</think> \boxed{7}"], [r"so \boxed{8} and..."])
    assert {name: score.value for name, score in scores.items()} == dict.fromkeys(scores, 0.5)
    assert list(scores) == ["acc", "no_answer", "unclosed", "length_capped"]
    assert asked.rendered.options == Asked("aime24", tokenizer(), invented).rendered.options


def test_gpt_oss_is_scored_on_its_final_channel(invented):
    asked = Asked("aime24", tokenizer(tiny.TEMPLATE + "{# <|channel|>final<|message|> #}"), invented)
    analysis = r"<|channel|>analysis<|message|>\boxed{8}"
    scores = asked.score([analysis + r"<|end|><|start|>assistant<|channel|>final<|message|>\boxed{7}"], [analysis])
    assert (scores["acc"].value, scores["unclosed"].value) == (0.5, 0.5)


CHANNELS = tiny.TEMPLATE + "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
BY_FIELD = (
    "{% for m in messages %}{% if m.reasoning_content %}<|a|><|self|>{{ m.reasoning_content }}<|end|>{% endif %}"
    "<|{{ m.role[0] }}|><|text|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|a|>{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "added", "options", "block"),
    [
        (CHANNELS, [], {"think": True}, "<|channel>thought\n{}<channel|>"),
        (CHANNELS, [], {"think_end": "<channel|>"}, "<|channel>thought\n{}<channel|>"),
        (tiny.TEMPLATE + "{# <thought></thought> #}", [], {}, "<thought>{}</thought>"),
        (tiny.TEMPLATE + "{# <|START_THINKING|><|END_THINKING|> #}", [], {}, "<|START_THINKING|>{}<|END_THINKING|>"),
        (tiny.TEMPLATE + "{# ◁think▷ ◁/think▷ #}", [], {}, "◁think▷{}◁/think▷"),
        (tiny.TEMPLATE + "<think>", [], {}, "{}</think>"),
        (BY_FIELD, [], {}, "<|self|>{}<|end|><|a|><|text|>"),
        (tiny.TEMPLATE, ["[THINK]", "[/THINK]"], {"think": True}, "[THINK]{}[/THINK]"),
        (
            tiny.TEMPLATE,
            ["<|begin_of_thought|>", "<|end_of_thought|>"],
            {"think": True},
            "<|begin_of_thought|>{}<|end_of_thought|>",
        ),
        (tiny.TEMPLATE, [], {"think_start": "<analysis>"}, "<analysis>{}</analysis>"),
        (tiny.TEMPLATE, ["<done>"], {"think_end": "token:320"}, "{}<done>"),
        (tiny.TEMPLATE, [], {"think_start": "Hmm,", "think_end": "So:"}, "Hmm, {} So:"),
    ],
    ids=range(12),
)
def test_marks_come_from_the_template_the_tokenizer_or_the_user(invented, template, added, options, block):
    (own := tokenizer(template)).add_tokens(added, special_tokens=True)
    thought = block.format(r"\boxed{8}")
    scores = Asked("aime24", own, invented, **options).score(
        [thought + r"\boxed{7}"], [thought.partition("}")[0] + "}"]
    )
    assert (scores["acc"].value, scores["unclosed"].value) == (0.5, 0.5)


def test_marks_of_a_tokenizers_description_of_responses_are_used():
    (own := tokenizer()).response_template = {"fields": {"thinking": {"open": "<a>\n", "close": "<b>"}}}
    assert reasoning.of_tokenizer(own) == ("<a>", "<b>")


def test_requests_keep_their_keys_where_the_model_is_not_expected_to_reason(invented):
    (with_tokens := tokenizer()).add_tokens(["<think>", "</think>"])
    for own in (with_tokens, tokenizer(CHANNELS)):
        assert Asked("aime24", own, invented).samples[0].requests[0].sampling.think_end == ""


def test_switch_reaches_the_template_and_is_off_for_choices(invented):
    def ask(name, template, **options):
        return Asked(name, tokenizer(template), invented, include=[DEFINITIONS], limit=1, **options)

    on, off = (ask("write", SWITCHED, chat=True, think=think).samples[0].requests[0] for think in (True, False))
    assert (off.prompt, on.sampling.think_end, off.sampling.think_end) == (
        on.prompt + "<think></think>",
        "</think>",
        "",
    )
    choices = ask("choose", SWITCHED, think=True)
    assert choices.samples[0].requests[0].prompt.endswith("</think>") and choices.rendered.options["think"] is False
    assert "Add --no-think" in ask("choose", OPENING, chat=True).refusal
    assert "no switch" in ask("write", OPENING, chat=True, think=False).refusal


def test_budget_as_large_as_the_window_keeps_the_whole_prompt():
    asked = fit(Request("generate_until", "Q", sampling=Sampling(32768)), [Span([0] * 300)], 32768, truncate=False)
    assert (asked.truncated, asked.sampling.max_tokens) == (False, 32468)


@pytest.mark.slow
def test_real_engine_reasons_past_a_stop_string_and_more_repeats_compute_only_those(tmp_path, invented, model, engine):
    user = User(tmp_path, invented)
    arguments = ["-c", model, "-t", "gpqa:diamond", "--limit", 3, "--engine", engine, "--think-end", "e"]
    arguments += ["--gen", "temperature=1", "--gen", 'until=["1", "2", "3"]', "--engine-arg", "max_model_len=400"]
    assert user.run(*arguments, "--repeats", 8)["requests"]["computed"] == 24
    outcome = user.run(*arguments, "--repeats", 16)
    assert (outcome["requests"]["computed"], outcome["requests"]["reused"]) == (24, 24)
    assert {"acc", "pass@16", "maj@16", "no_answer", "unclosed"} < {row["metric"] for row in outcome["scores"]}
    assert {(row["n"], row["truncated"]) for row in outcome["scores"]} == {(3, 0)}

    texts = [text for row in user.query("samples") if len(row["responses"]) == 16 for text in row["responses"]]
    assert len(texts) == 48 and len(set(texts)) > 40
    assert any(set(text.partition("e")[0]) & set("123") for text in texts)
    assert not any(set(text.partition("e")[2]) & set("123") for text in texts)
