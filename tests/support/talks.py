"""Sets up judged sweeps on the scripted engine, whose answers and verdicts follow from rules about their prompts."""

import json

from support import tiny
from support.user import read_trace

ROOMY = {"max_position_embeddings": 16384}
TOOL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ (tool.function or tool) | tojson }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
RULES = [
    [r"as in \[\[7\]\]", "It will do. [[#]]"],
    [r"\[\[TIE\]\]", "The first. [[A]]"],
    [r"\[\[INCORRECT\]\]", "It agrees. [[CORRECT]]"],
    ["GRADE:", "GRADE: C"],
    ["", "I say #."],
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Talks:
    """Has three checkpoints, two judges, and a file of conversations of two turns each."""

    def __init__(self, user, model, questions=6):
        self.user, folder = user, user.folder
        self.checkpoints = tiny.training_run(model, folder / "run", [1, 2, 3])
        for change, name in enumerate(("judge", "other-judge"), 100):
            tiny.copy(model, folder / name, change=change)
        rows = [
            {"id": n, "kind": "odd" if n % 2 else "even", "turns": [f"Say {n}.", "Again."]} for n in range(questions)
        ]
        self.file = write_rows(folder / "talk.jsonl", rows)
        self.says()

    def says(self, *rules):
        """These rules come before the usual ones."""
        (self.user.folder / "says.json").write_text(json.dumps([*rules, *RULES]))

    def engine(self, role="", **more):
        folder = self.user.folder
        settings = {"says": folder / "says.json", "trace": folder / f"{role or 'model-'}trace", **more}
        pairs = [word for name, value in settings.items() for word in (f"--{role}engine-arg", f"{name}={value}")]
        return [f"--{role}engine", "scripted", *pairs]

    def arguments(self, *more, checkpoint="run", task="talk.jsonl", judge="judge", engine=None, judge_engine=None):
        judged = ["--judge", judge, *self.engine("judge-", **judge_engine or {})] if judge else []
        return ["-c", checkpoint, "-t", task, *self.engine(**engine or {}), *judged, *more]

    def run(self, *more, status=0, **settings):
        return self.user.run(*self.arguments(*more, **settings), status=status)

    def refused(self, *more, **settings):
        return self.user.refused(*self.arguments(*more, **settings))

    def computed(self, role):
        return read_trace(self.user.folder / f"{role}-trace")


def main_scores(outcome):
    return {row["checkpoint"]: row["value"] for row in outcome["scores"] if row["main"]}
