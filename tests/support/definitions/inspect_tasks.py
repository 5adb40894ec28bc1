"""Tasks as a user of Inspect would write them, sound and faulty."""

import time

from inspect_ai import Task, task
from inspect_ai.dataset import Sample, hf_dataset
from inspect_ai.model import ChatMessageUser, ContentImage, get_model
from inspect_ai.scorer import Score, accuracy, choice, includes, model_graded_qa, scorer
from inspect_ai.solver import generate, multiple_choice, solver, use_tools
from inspect_ai.tool import tool


def questions(count=4):
    return [Sample(f"Say {number}.", target=str(number)) for number in range(count)]


@task
def graded(count=4):
    return Task(questions(count), scorer=model_graded_qa(model="openai/gpt-4o"))


@task
def shuffled():
    samples = [Sample(f"Pick {n}.", choices=["right", "wrong", "worse"], target="A") for n in range(6)]
    return Task(samples, solver=multiple_choice(shuffle=True), scorer=choice())


@tool
def add():
    async def execute(a: int, b: int):
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    return execute


@task
def adding():
    samples = [Sample("Add well.", target="42"), Sample("Add badly.", target="42")]
    return Task(samples, solver=[use_tools(add()), generate()], scorer=includes(), message_limit=6)


@solver
def with_a_critic():
    async def solve(state, generate):
        state = await generate(state)
        critique = await get_model(role="grader").generate(f"Criticise: {state.output.completion}")
        state.messages.append(ChatMessageUser(content=critique.completion))
        return await generate(state)

    return solve


@task
def revised():
    return Task(questions(), solver=with_a_critic(), scorer=includes())


@scorer(metrics=[accuracy()])
def troubled(trouble):
    async def score(state, target):
        if target.text == "2" and "boom" in state.output.completion:
            time.sleep(600 if trouble == "hang" else 0)
            raise ZeroDivisionError("no luck")
        return Score(value=1)

    return score


@task
def raising():
    return Task(questions(), scorer=troubled("raise"))


@task
def hanging():
    return Task(questions(), scorer=troubled("hang"))


@solver
def timed():
    async def solve(state, generate):
        state.user_prompt.text += f" It is {time.time()}."
        return await generate(state)

    return solve


@task
def unrepeatable():
    return Task(questions(), solver=timed(), scorer=model_graded_qa())


@task
def boxed(kind="docker"):
    return Task(questions(), scorer=includes(), sandbox=kind)


@task
def pictured():
    picture = ChatMessageUser(content=[ContentImage(image="data:image/png;base64,AAAA")])
    return Task([Sample([picture], target="cat")], scorer=includes())


@task
def gated():
    return Task(hf_dataset("tests/gated", split="test"), scorer=includes())
