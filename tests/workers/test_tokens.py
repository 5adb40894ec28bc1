"""Requests are encoded and fitted to the window, and answers decoded, as on lm-eval's vLLM backend."""

import datetime
import functools
import itertools
import random
import threading

import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.checkpoint import positions
from evalsweep.workers.decoding import Answer, Text
from evalsweep.workers.encoding import Encoder, fit, load_tokenizer
from support import tiny
from support.direct import ask, load

BOS, EOS = 0, 1


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.build_tokenizer())


def generation(prompt, budget=4):
    return Request("generate_until", prompt, sampling=Sampling(budget))


def fitted(encoder, request, window, truncate=False):
    return fit(request, encoder.spans([request])[0], window, truncate=truncate)


def test_every_request_starts_with_exactly_one_bos(encoder):
    chat = encoder.chat([{"role": "user", "content": "Hello"}])
    assert chat.startswith("<s>")
    requests = [generation(prompt) for prompt in ("Hello", chat, "")]
    requests += [Request("loglikelihood", prompt, " yes") for prompt in ("Hello", chat, "", "\n")]
    requests += [
        Request("loglikelihood", "", "<s>yes"),
        *(Request("loglikelihood_rolling", text) for text in ("Hi", chat)),
    ]
    for request, (span,) in zip(requests, encoder.spans(requests), strict=True):
        assert span.tokens[0] == BOS and span.tokens.count(BOS) == 1, request


@pytest.mark.parametrize("length", [1, 13, 14, 15, 28, 29, 50])
def test_rolling_windows_are_those_of_lm_eval_on_vllm(encoder, length):
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    request = fitted(encoder, Request("loglikelihood_rolling", "".join("#%&"[n % 3] for n in range(length))), 16)
    tokens = encoder.tokenizer.encode(request.prompt, add_special_tokens=False)
    expected = [make_disjoint_window(pair) for pair in get_rolling_token_windows(tokens, BOS, 14, 1)]
    assert encoder.spans([request])[0] == [(before + scored, len(scored)) for before, scored in expected]
    assert (request.window is None) == (len(expected) == 1)


PIECES = [
    "What",
    " is",
    " 12",
    "3",
    " ",
    "  ",
    "\n",
    "\n\n",
    "Answer:",
    "'s",
    "é",
    "日本",
    "<s>",
    "-" * 70,
    "a" * 90,
    "?",
]


def few_shot_requests(rng):
    def text(most):
        return "".join(rng.choices(PIECES, k=rng.randrange(most)))

    block = text(120)
    prompts = [block + text(12) for _ in range(5)]
    requests = [Request("loglikelihood", prompt, text(4) + "x") for prompt in prompts for _ in range(3)]
    return [*requests, *map(generation, prompts)]


def assert_splicing_changes_no_token(tokenizer):
    rng = random.Random(0)
    for requests in (few_shot_requests(rng) for _ in range(150)):
        assert Encoder(tokenizer).spans(requests) == Encoder(tokenizer, splices=False).spans(requests)


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_context_that_is_tokenised_once_gives_the_tokens_of_each_whole_text(sentencepiece):
    assert_splicing_changes_no_token(tiny.build_tokenizer(sentencepiece=sentencepiece))


def test_real_tokenizer_also_gives_the_tokens_of_each_whole_text(smollm):
    assert_splicing_changes_no_token(load_tokenizer(smollm, trust_remote_code=False))


def test_few_shot_block_is_tokenised_once_for_all_questions_and_choices(monkeypatch):
    encoder, lengths = Encoder(tiny.build_tokenizer()), []
    tokenise = encoder._tokens
    monkeypatch.setattr(
        encoder, "_tokens", lambda texts, special: lengths.extend(map(len, texts)) or tokenise(texts, special)
    )
    block = "What is 1 + 2?\nAnswer: 3\n\n" * 200
    encoder.spans([Request("loglikelihood", f"{block}What is {n}?", f" {m}") for n in range(20) for m in range(4)])
    assert sum(length >= len(block) for length in lengths) == 1


def test_tokenising_is_off_the_thread_that_steps_the_engine(model, monkeypatch):
    engine, sink = load(model)
    spans, threads = engine.encoder.spans, []
    monkeypatch.setattr(engine.encoder, "spans", lambda batch: threads.append(threading.get_ident()) or spans(batch))
    ask(engine, sink, [generation("What is")])
    assert threads and threading.get_ident() not in threads


def test_budget_shrinks_before_a_prompt_is_cut(encoder):
    request = generation("#" * 9, 10)
    assert fitted(encoder, request, 20) is request
    assert fitted(encoder, request, 11) == generation("#" * 9, 1)
    with pytest.raises(InputError, match="has 10 tokens, but the window of 10"):
        fitted(encoder, request, 10)
    cut = fitted(encoder, request, 14, truncate=True)
    assert cut.truncated and cut.sampling.max_tokens == 10 and len(encoder.spans([cut])[0][0].tokens) == 4
    with pytest.raises(InputError, match="leaves no prompt"):
        fitted(encoder, request, 10, truncate=True)


@pytest.mark.parametrize(("continuation", "cause"), [("", "adds no token"), ("#" * 20, "continuation alone has 20")])
def test_continuation_that_cannot_be_scored_is_refused(encoder, continuation, cause):
    with pytest.raises(InputError, match=cause):
        fitted(encoder, Request("loglikelihood", "Hello", continuation), 16, truncate=True)


@pytest.mark.parametrize("form", ["%d %b %Y", "%Y-%m-%d", "%B %-d, %Y", "%A, %H:%M", "100%% on %%d %d", "no date", ""])
def test_templates_date_is_what_python_prints_for_the_first_of_january_2025(form):
    tokenizer = tiny.build_tokenizer()
    template = (
        "  {% if strftime_now is defined %}\n{% macro today() %}{{ strftime_now(FORM) }}{% endmacro %}\n"
        "{{ '<' + today() + '>' }} {{ strftime_now(FORM)[:2] }}{% endif %}"
    ).replace("FORM", repr(form))
    date = datetime.datetime(2025, 1, 1).strftime(form)
    for tokenizer.chat_template in (template, {"default": template, "tool_use": "tools"}):
        assert Encoder(tokenizer).chat([{"role": "user", "content": "x"}]) == f"<{date}> {date[:2]}"


def test_templates_see_a_fixed_date_and_may_refuse():
    tokenizer = tiny.build_tokenizer()
    messages = [{"role": "system", "content": "x"}]
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert Encoder(tokenizer).chat(messages) == "2025-01-01"
    for template, cause in (("{{ raise_exception('no system role') }}", "no system role"), (None, "no chat template")):
        tokenizer.chat_template = template
        with pytest.raises(InputError, match=cause):
            Encoder(tokenizer).chat(messages)


def answer(tokenizer, tokens, sampling, prompt=(BOS,)):
    growing = Answer(tokenizer, list(prompt), sampling, {EOS})
    for token in tokens:
        growing.push(token)
        if growing.finish_reason:
            break
    return growing.text, growing.finish_reason


@pytest.mark.parametrize(
    ("written", "sampling", "expected"),
    [
        ("né 日本</s>more", Sampling(99), ("né 日本", "stop")),
        ("one #% two", Sampling(99, ("#%",)), ("one ", "stop")),
        ("a Then b", Sampling(99, ("he",)), ("a T", "stop")),
        ("#%&#%&", Sampling(3), ("#%&", "length")),
        ("#%&#%&", Sampling(3, ("&",)), ("#%", "stop")),
        ("#日", Sampling(3), ("#", "length")),
        ("#<s>%</s>", Sampling(99), ("#<s>%", "stop")),
        ("#<s>%</s>", Sampling(99, skip_special_tokens=True), ("#%", "stop")),
    ],
)
def test_answer_ends_where_it_should(encoder, written, sampling, expected):
    assert answer(encoder.tokenizer, encoder.tokenizer.encode(written, add_special_tokens=False), sampling) == expected


def first_end(pieces, sampling):
    """Searches the whole text after every piece. Returns how many pieces it takes to end, and the text that is kept."""
    start = None
    for count, whole in enumerate(itertools.accumulate(pieces), 1):
        _, reasoned, after = whole.partition(sampling.think_end)
        if start is None and not sampling.is_reasoning(whole) and (after.strip() or not reasoned):
            start = len(whole) - len(after.lstrip()) if reasoned else 0
        if start is not None and any(stop in whole[start:] for stop in sampling.stop):
            kept = functools.reduce(lambda text, stop: text.partition(stop)[0], sampling.stop, whole[start:])
            return count, whole[:start] + kept
    return len(pieces), whole


def test_searching_each_piece_once_ends_an_answer_where_searching_it_all_would():
    rng = random.Random(0)
    for _ in range(3000):
        stops = tuple(rng.sample(["\n\n", "ab", "b a", "t>a"], rng.randrange(1, 3)))
        whole = rng.choice(["", "<t>", "\n<t>"]) + "".join(rng.choices(["a", "b", " ", "\n", "</t>", "</"], k=14))
        cuts = sorted(rng.sample(range(1, len(whole)), 8))
        pieces = [whole[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
        sampling = Sampling(99, stops, think_start="<t>", think_end="</t>")
        text, count = Text(sampling, ""), 0
        while count < len(pieces) and not text.is_ended:
            text.write(pieces[count])
            count += 1
        assert (count, text.text) == first_end(pieces, sampling), (pieces, stops)


def test_sentencepiece_answer_keeps_its_leading_space():
    tokenizer = tiny.build_tokenizer(sentencepiece=True)
    prompt, whole = tokenizer.encode("What is"), tokenizer.encode("What is yes")
    assert answer(tokenizer, [*whole[len(prompt) :], EOS], Sampling(9), prompt) == (" yes", "stop")


@pytest.mark.parametrize(
    ("rope", "largest", "depends"),
    [
        (None, 4096, False),
        ({"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 1024}, 4096, False),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}, 16384, False),
        ({"full_attention": {"rope_type": "dynamic", "factor": 2}}, 8192, True),
    ],
)
def test_rope_settings_give_the_largest_window_and_whether_it_changes_numbers(rope, largest, depends):
    config = {"text_config": {"max_position_embeddings": 4096, "rope_parameters": rope}}
    assert (positions.largest_window(config), positions.depends_on_window(config)) == (largest, depends)
