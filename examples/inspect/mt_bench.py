"""An Inspect task that asks MT-Bench's two turns, and has the grader rate each answer. Inspect runs it as it is.

    evalsweep run -c runs/sft -t inspect:examples/inspect/mt_bench.py -T questions=$PWD/question.jsonl --judge X

The questions are `fastchat/llm_judge/data/mt_bench/question.jsonl` of https://github.com/lm-sys/FastChat.
"""

import re

from inspect_ai import Task, task
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.model import ChatMessageUser, GenerateConfig, get_model
from inspect_ai.scorer import Score, mean, scorer, stderr
from inspect_ai.solver import solver

QUESTION = "Rate the answer from 1 to 10, as in [[7]].\n\nQuestion: {question}\n\nAnswer: {answer}"


def as_sample(row):
    return Sample(row["turns"][0], id=row["question_id"], metadata={"turns": row["turns"], "category": row["category"]})


@solver
def all_turns():
    async def solve(state, generate):
        state = await generate(state)
        for turn in state.metadata["turns"][1:]:
            state.messages.append(ChatMessageUser(content=turn))
            state = await generate(state)
        return state

    return solve


@scorer(metrics=[mean(), stderr()])
def rating():
    async def score(state, target):
        grader = get_model(role="grader")
        answers = [message.text for message in state.messages if message.role == "assistant"]
        ratings = []
        for question, answer in zip(state.metadata["turns"], answers, strict=True):
            prompt = QUESTION.format(question=question, answer=answer)
            verdict = (await grader.generate(prompt, config=GenerateConfig(max_tokens=256))).completion
            if not (found := re.findall(r"\[\[(10|[1-9])\]\]", verdict)):
                return Score.unscored(reason="grader_failed", explanation=f"No rating in its output: {verdict}")
            ratings.append(int(found[-1]))
        return Score(value=sum(ratings) / len(ratings), answer=answers[-1])

    return score


@scorer(metrics=[mean(), stderr()])
def characters():
    async def score(state, target):
        return Score(value=len(state.output.completion), answer=state.output.completion)

    return score


@task
def mt_bench(questions="question.jsonl", judged=True):
    """Without a judge it only measures the length of the last answer."""
    return Task(json_dataset(questions, as_sample), solver=all_turns(), scorer=rating() if judged else characters())
