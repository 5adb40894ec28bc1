"""Makes up requests in the shape of a few-shot benchmark, so that no dataset is needed."""

import random
from dataclasses import dataclass

from evalsweep.orchestrator.plan.probe import TokenizerSource
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.workers.encoding import Encoder

SMALLEST_WINDOW = 256

_PEOPLE = ("keeper", "baker", "pilot", "nurse", "miller", "tailor", "farmer", "judge")
_THINGS = ("lamp", "boat", "map", "coat", "clock", "rope", "book", "key")
_PLACES = ("tower", "harbour", "market", "garden", "kitchen", "station", "school", "barn")
_ANSWER_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Workload:
    choices: list[Request]
    """These are compared with transformers. They also warm the engine up."""
    answers: list[Request]
    timed: list[Request]
    """These follow other examples, so that no cache knows them."""
    longest: Request
    """With the token that vLLM adds to every request, this fills the window."""


def make_workload(tokenizer: TokenizerSource, window: int, timed_questions: int) -> Workload:
    if window < SMALLEST_WINDOW:
        raise InputError(f"verify needs a window of {SMALLEST_WINDOW} tokens, not {window}.", "Raise max_model_len.")
    encoder, rng = tokenizer.encoder(), random.Random(0)
    first, second = (_examples(encoder, rng, min(400, window // 2)) for _ in range(2))
    answers = [
        Request("generate_until", first + _question(rng)[0], sampling=Sampling(_ANSWER_TOKENS)) for _ in range(4)
    ]
    # A tokenizer gives at least a token for each word, and the request's window cuts off what is too much.
    document = "".join(_solved(rng) for _ in range(window // 16 + 1))
    question, choices = _question(rng)
    longest = Request("loglikelihood", document + question, choices[0], window=window)
    return Workload(_choices(rng, first, 4), answers, _choices(rng, second, timed_questions), longest)


def _question(rng: random.Random) -> tuple[str, list[str]]:
    """Returns a question and its choices, of which the first is right."""
    person, thing, places = rng.choice(_PEOPLE), rng.choice(_THINGS), rng.sample(_PLACES, 4)
    question = f"The {person} left a {thing} in the {places[0]} on day {rng.randrange(1000)}. Where is it?\nAnswer:"
    return question, [f" It is in the {place}." for place in places]


def _solved(rng: random.Random) -> str:
    question, choices = _question(rng)
    return f"{question}{choices[0]}\n\n"


def _examples(encoder: Encoder, rng: random.Random, tokens: int) -> str:
    text = ""
    while len(encoder.encode([longer := text + _solved(rng)])[longer]) <= tokens:
        text = longer
    return text


def _choices(rng: random.Random, examples: str, questions: int) -> list[Request]:
    """Alternates questions with choices of several tokens and of one, since engines treat those differently."""
    requests = []
    for number in range(questions):
        question, choices = _question(rng)
        endings = [" A", " B", " C", " D"] if number % 2 else choices
        requests += [Request("loglikelihood", examples + question, ending) for ending in endings]
    return list(dict.fromkeys(requests))
