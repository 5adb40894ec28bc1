"""The `server` engine meets stand-ins for KoboldCpp, a hosted API and faults. test_deployed.py has real ones."""

import contextlib
import email.utils
import json
import threading
import time

import pytest

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Request, Sampling
from evalsweep.workers.encoding import as_messages
from evalsweep.workers.engines.servers.client import Away, Client
from evalsweep.workers.engines.servers.probing import probe
from evalsweep.workers.engines.servers.served import Address, Trace
from support import tiny
from support.direct import ask, connect
from support.servers import Api, Kobold
from support.user import finish, wait_for

CHOICE = Request("loglikelihood", "one two", " three four")


def asking(prompt, budget=8, **settings):
    return Request("generate_until", prompt, sampling=Sampling(budget, **settings))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as servers:
        yield lambda kind, **settings: servers.enter_context(contextlib.closing(kind(**settings)))


def echoing(logprobs, top):
    choice = {"logprobs": {"token_logprobs": logprobs, "top_logprobs": [top] * len(logprobs)}}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 4}}


def at(*servers):
    return "--engine", "server", "--engine-arg", f"url={','.join(server.url for server in servers)}"


def test_kobold_stand_in_replies_as_the_recordings_do(serve, shared_data):
    def is_within(part, whole):
        if isinstance(part, dict):
            return all(name in whole and is_within(value, whole[name]) for name, value in part.items())
        return is_within(part[0], whole[0]) if isinstance(part, list) else type(part) is type(whole)

    server = serve(Kobold)
    for name in (
        "busy",
        "completions",
        "models",
        "overlong",
        "perf",
        "props",
        "stop-string",
        "token-id-prompt",
        "tokencount",
        "true-max-context",
        "version",
    ):
        recorded = json.loads((shared_data / "server-replies" / f"koboldcpp-1.84.2-{name}.json").read_text())
        server.busy, body = int(name == "busy"), recorded["request"]["body"]
        body = body | {"prompt": "word " * 1500} if name == "overlong" else body
        status, reply = server.handle(recorded["request"]["path"], body, {})
        assert status == recorded["response"]["status"] and is_within(reply, recorded["response"]["body"]), name
        assert (
            name != "overlong"
            or reply["usage"]["prompt_tokens"] == recorded["response"]["body"]["usage"]["prompt_tokens"]
        )


def test_kobold_is_asked_one_text_at_a_time_with_one_bos_and_a_real_seed(serve):
    server = serve(Kobold, delay=0.01)
    engine, sink = connect(server.url, max_num_seqs=8)
    requests = [asking("a b", stop=("and",)), asking("a b c", 2), asking("<s>a b"), asking("a", temperature=1.0)]
    answers = [(response.text, response.finish_reason) for response in ask(engine, sink, requests)]
    assert answers[:3] == [
        (" 3 tokens\u2028read", "stop"),
        (" 4 tokens", "length"),
        (" 3 tokens\u2028read and no more", "stop"),
    ]
    assert server.most_busy == 1 and all(0 < body["seed"] < 10**6 for body in server.asked)
    assert "--noshift" in sink.notices[0]


def test_prompt_that_kobold_would_cut_or_has_cut_fails(serve):
    server = serve(Kobold, context=100)
    engine, sink = connect(server.url)
    before, after, huge, fine = ask(engine, sink, [asking("w " * count) for count in (1020, 200, 60_000, 91)])
    assert "would cut the prompt: 1,021 tokens" in before.reason and "would cut the prompt: 60,0" in huge.reason
    assert after.reason == "KoboldCpp cut the prompt to 92 of its 201 tokens" and fine.text.startswith(" 92 ")


def test_kobold_sweep_refuses_choices_by_name_and_marks_its_result(serve, user):
    server = serve(Kobold, shown_context=40, context=40)
    tasks = ["choose", {"name": "write", "limit": 3, "chat": True}, {"name": "write", "fewshot": 9}]
    outcome = user.run(user.write_sweep(checkpoints=["smol-q4"], tasks=tasks), *at(server), status=1)
    first, second = outcome["problems"]
    assert "cannot take choose" in first and "exact log-likelihoods, which KoboldCpp does not give" in first
    assert "the window of 40" in second and server.asked[-1]["prompt"].startswith("[user] What is")
    assert {(row["model"], row["task"], row["n"], row["by_label"]) for row in outcome["scores"]} == {
        ("smol-q4", "write", 3, True)
    }
    assert "weights known by label" in user.call("scores", "--long").stdout


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((200, None), "lacks what was asked for"),
        ((200, {"choices": [{"logprobs": None}], "usage": {"prompt_tokens": 4}}), "lacks what was asked for"),
        (echoing([-1], {}), "no log-probabilities"),
        *((echoing([value] * 4, {"a": -1}), "no usable") for value in (None, -9999.0, float("nan"))),
        ((400, {"error": {"message": "too long"}}), "HTTP 400: too long"),
    ],
)
def test_missing_numbers_give_no_score(serve, reply, reason):
    server = serve(Api)
    engine, sink = connect(server.url)
    assert ask(engine, sink, [CHOICE])[0].logprob < 0
    server.faults = [reply]
    assert reason in ask(engine, sink, [CHOICE])[0].reason


@pytest.mark.parametrize("chat_only", [False, True])
def test_any_server_that_cuts_a_prompt_is_caught(serve, chat_only):
    engine, sink = connect(serve(Api, context=50, chat_only=chat_only).url)
    prompt = as_messages([{"role": "user", "content": "w " * 70}]) if chat_only else "w " * 51
    assert ask(engine, sink, [asking(prompt)])[0].reason == "the server cut the prompt to 50 tokens"


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured_and_concurrency_is_bounded(serve, as_date):
    server = serve(Api, delay=0.05)
    engine, sink = connect(server.url, max_num_seqs=3)
    server.asked.clear()
    server.faults = [
        (429, {}, ("retry-after", email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else "1"))
    ]
    assert all(response.text for response in ask(engine, sink, [asking("w " * count) for count in range(1, 13)]))
    times = [body["time"] - server.asked[0]["time"] for body in server.asked]
    assert len(times) == 13 and times[4] > 0.95 and server.most_busy == 3


def test_broken_stream_slow_reply_and_error_are_retried_a_bounded_number_of_times(serve):
    server = serve(Api, faulty='"max_tokens": 2,')
    engine, sink = connect(server.url, timeout=0.3)
    server.faults = [(200, [{"choices": [{"text": "half"}]}]), lambda: time.sleep(1), (500, {})]
    assert ask(engine, sink, [asking("a b", 2)])[0].text == " 2 tokens"
    server.faults = [(500, {"error": "broken"})] * 9
    assert ask(engine, sink, [asking("a b", 2)]) == [Failure(asking("a b", 2).key(), "HTTP 500: broken")]
    assert len(server.faults) == 5


@pytest.mark.parametrize("precision", [0, 0.05])
def test_restart_loses_nothing_unless_another_model_comes_back(serve, precision):
    server = serve(Api)
    engine, sink = connect(server.url)
    expected = ask(engine, sink, [CHOICE])
    server.close()
    server.precision = precision
    threading.Timer(0.5, server.start).start()
    with pytest.raises(InputError, match="does not answer as") if precision else contextlib.nullcontext():
        assert ask(engine, sink, [CHOICE]) == expected
    assert bool(sink) != bool(precision)


def test_other_weights_behind_a_gateways_503_are_noticed(serve):
    server = serve(Api)
    engine, sink = connect(server.url)
    server.faults, server.precision = [(503, {})], 0.05
    with pytest.raises(InputError, match="does not answer as"):
        ask(engine, sink, [CHOICE])
    assert not sink


def test_answer_that_a_server_caps_below_its_budget_fails(serve):
    server = serve(Api)
    engine, sink = connect(server.url)
    server.cap = 3
    assert "short of its budget" in ask(engine, sink, [asking("a")])[0].reason


def test_unsteady_server_is_not_taken_for_a_steady_one():
    unsteady, steady = Trace([], 0, None), Trace([], 0, "text")
    assert not unsteady.matches(steady, 1) and unsteady.matches(unsteady, 0) and steady.matches(steady, 0)


def test_another_models_tokenizer_is_refused(serve, model):
    with pytest.raises(InputError, match="not that of the model being served"):
        connect(serve(Api).url, model)


def test_hidden_template_is_keyed_and_its_reasoning_is_found(serve):
    plain, reasoning = (
        probe(Client(Address(serve(Api, chat_only=True, thinks=thinks).url)), None) for thinks in (False, True)
    )
    assert plain.reported != reasoning.reported
    assert ["</think>" in served.template for served in (plain, reasoning)] == [False, True]


def test_server_that_stays_away_ends_the_engine(serve):
    server = serve(Api)
    engine, sink = connect(server.url, patience=0.3)
    server.close()
    with pytest.raises(Away, match="does not answer"):
        ask(engine, sink, [CHOICE])


def test_reasoning_that_a_server_sets_apart_is_kept_and_does_not_stop_the_answer(serve):
    engine, sink = connect(serve(Api, chat_only=True, thinks=True).url)
    request = asking(
        as_messages([{"role": "user", "content": "a"}]), stop=(" and",), think_start="<think>", think_end="</think>"
    )
    assert ask(engine, sink, [request])[0].text == "<think>this and that</think> 1 tokens\u2028read"


def test_hosted_api_takes_chats_and_its_key_is_stored_nowhere(serve, user):
    server = serve(Api, chat_only=True, key="hunter2", models=("small", "large"))
    arguments = ("-c", "large", "-t", "write", "--limit", 2, *at(server))
    user.env["OPENAI_API_KEY"] = "hunter3"
    assert "Correct the API key in OPENAI_API_KEY" in (error := user.refused(*arguments)) and "hunter3" not in error
    user.env["OPENAI_API_KEY"] = "hunter2"
    assert "Add --chat" in user.refused(*arguments)
    assert user.run(*arguments, "--chat", "--fewshot", 1)["requests"]["computed"] == 2
    assert [message["role"] for message in server.asked[-1]["messages"]] == ["user", "assistant", "user"]
    assert server.asked[-1]["model"] == "large"
    assert not any(b"hunter" in file.read_bytes() for file in user.store.rglob("*") if file.is_file())


def test_half_of_a_surrogate_pair_in_any_reply_becomes_a_replacement_character(serve, user):
    server = serve(Api, tokenizes=False, models=("half \ud83d",))

    def streamed(*pieces):
        return 200, [{"choices": [{"text": piece}]} for piece in pieces] + [{"choices": [{"finish_reason": "stop"}]}]

    arguments = ("-c", "served", "-t", "write", "--limit", 3, *at(server), "--engine-arg", "max_num_seqs=1")
    server.faulty = "What is"
    server.faults = [streamed("a\ud83d b"), streamed("\ud83d", "\ude00"), (400, {"error": {"message": "bad \udc00"}})]
    (problem,) = user.run(*arguments, status=1)["problems"]
    assert "bad \ufffd" in problem
    assert user.run(*arguments)["requests"]["computed"] == 1
    assert {"a\ufffd b", "\U0001f600"} < {row["responses"][0] for row in user.query("samples")}


def test_model_that_only_samples_refuses_a_greedy_task_with_a_remedy_that_works(serve, user):
    arguments = (
        "-c",
        "served",
        "-t",
        "write",
        "--limit",
        2,
        "--chat",
        *at(serve(Api, chat_only=True, only_samples=True)),
    )
    error = user.refused(*arguments)
    assert "it asks for temperature 0" in error
    remedy = error.partition(", add ")[2].strip().removesuffix(".").split()
    assert user.run(*arguments, *remedy)["requests"]["computed"] == 2


def test_tokens_that_a_server_had_cached_do_not_count_as_computed(serve):
    engine, sink = connect((server := serve(Api)).url)
    counts = []
    for server.cached in (0, 3):
        sink.tokens = 0
        ask(engine, sink, [asking("a b c d e", 2)])
        counts.append(sink.tokens)
    assert counts == [6, 3]


@pytest.mark.parametrize(("is_newer", "adds_bos"), [(False, True), (False, False), (True, True), (True, False)])
def test_kobolds_way_with_bos_is_learnt_and_a_cut_of_one_token_is_still_caught(serve, is_newer, adds_bos):
    engine, sink = connect(serve(Kobold, is_newer=is_newer, adds_bos=adds_bos, context=100).url)
    prompts = ["a b c", "<s>a b c", "w " * (98 - adds_bos), "w " * (99 - adds_bos)]
    plain, with_bos, fitting, cut = ask(engine, sink, [asking(prompt, 2) for prompt in prompts])
    assert (plain.text, with_bos.text, fitting.text) == (f" {3 + adds_bos} tokens", " 4 tokens", " 98 tokens")
    assert cut.reason == "KoboldCpp cut the prompt to 98 of its 99 tokens"


def test_newer_kobold_stand_in_treats_bos_as_the_recordings_do(serve, shared_data):
    server = serve(Kobold, is_newer=True, adds_bos=False)
    for path in sorted(shared_data.glob("server-replies/koboldcpp-1.104-[ct]*.json")):
        recorded = json.loads(path.read_text())
        body, expected = recorded["request"]["body"], recorded["response"]["body"]
        # The recorded prompts have five tokens, after the BOS with which one of them begins.
        prompt = "<s>" * body["prompt"].startswith("<") + "a b c d e"
        _, reply = server.handle(recorded["request"]["path"], body | {"prompt": prompt}, {})
        counts = [own.get("value") or own["usage"]["prompt_tokens"] for own in (reply, expected)]
        assert counts[0] == counts[1], path.name


@pytest.mark.slow
def test_servers_share_work_but_not_with_another_precision_of_the_same_weights(serve, user, model, finished):
    first, second, fp8 = (
        serve(Api, tokenizes=False, delay=0.3 * (not shift), precision=shift) for shift in (0, 0, 0.05)
    )
    folder = finished[0][1] / "checkpoint-20"
    arguments = ("-c", folder, "-t", "choose", "--engine-arg", "patience=2", "--engine-arg", "max_num_seqs=4")
    run = user.launch(*arguments, *at(first, second))
    wait_for(lambda: min(len(first.asked), len(second.asked)) > 24)
    second.close()
    first.delay = 0
    outcome = finish(run)
    assert outcome["requests"]["computed"] == 200 and not outcome["scores"][0]["by_label"]
    assert outcome["scores"][0]["fingerprint"] == finished[1]["scores"][0]["fingerprint"]

    assert user.run(*arguments, *at(serve(Api, tokenizes=False)))["requests"]["computed"] == 0
    other = user.call("run", *user.data, *arguments, *at(fp8), "--dry-run", "--json")
    assert json.loads(other.stdout)["requests"]["pending"] == 200 and "answers differently" in other.stderr
    assert "does not answer as" in user.refused(*arguments, *at(first, fp8))


def test_one_server_cannot_stand_for_two_checkpoints(serve, user, model):
    tiny.training_run(model, user.folder / "math", [1, 2])
    error = user.refused("-c", "math", "-t", "choose", *at(serve(Api)))
    assert "cannot be both" in error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-c", "label", "--engine", "server"], "needs an address"),
        (["-c", "label", "--engine-arg", "url=ftp://127.0.0.1"], "not that of a server"),
        (["-c", "label", "--engine-arg", "url=me:hunter2@127.0.0.1:1"], "not that of a server"),
        (["-c", "label", "--engine-arg", "url=http://127.0.0..1:1"], "not that of a server"),
        (["-c", "label", "--engine-arg", "url={url}", "--engine-arg", "api_key=x"], "Put it in OPENAI_API_KEY"),
        (["-c", "label", "--engine-arg", "url={url}"], "has several models. It has a, b."),
        (["-c", "label", "--engine-arg", "url={url}", "--engine-arg", "model=c"], "has no model 'c'"),
        (["-c", "label", "--engine-arg", "url={url}/wrong"], "cannot be used (HTTP 404"),
        (["-c", "label", "--engine-arg", "url={closed}"], "Check the url"),
        (["-c", "./typo", "--engine-arg", "url={url}"], "does not exist"),
    ],
)
def test_bad_server_is_explained(serve, user, arguments, expected):
    (closed := Api()).close()
    places = {"url": serve(Api, models=("a", "b")).url, "closed": closed.url}
    assert expected in user.refused("-t", "write", *(word.format(**places) for word in arguments))
