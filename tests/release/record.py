"""Records what a release stores and prints: `python tests/release/record.py COMMIT tests/release/NAME.zip`.

The release's own code sweeps a user's folder. The archive holds that folder, with its store, and `surface.json`.
Record each release once, and never again: `test_release.py` holds every later version to it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
FOLDER = Path("/tmp/evalsweep-release")
"""The store records where its checkpoints were, so they lie at a path that is nobody's."""

ANSWER = {"limit": 2, "gen": {"max_gen_toks": 4}}
SAMPLED = {"limit": 2, "gen": {"max_gen_toks": 4, "temperature": 0.7}, "repeats": 2}
SWEEP = {
    "checkpoints": ["run"],
    "engine": "hf",
    "include_path": ["definitions"],
    "data_dir": "data",
    "tasks": [
        {"name": "exam", "limit": 4},
        {"name": "read", "limit": 2},
        {"name": "write", **SAMPLED},
        {"name": "aime24", **SAMPLED},
        *({"name": name, **ANSWER} for name in ("aime25", "math500", "gpqa:diamond", "gpqa:main", "gpqa:extended")),
        {"name": "written.csv", **ANSWER},
        {"name": "choices.jsonl", "fewshot": 1},
        {"name": "chats.jsonl", **ANSWER},
    ],
}
QUERIES = [
    ["scores", "--all"],
    ["samples", "-t", "choose,write,written.csv,chats"],
    ["compare", "run@1", "run@2"],
    ["best", "-m", "run", "-t", "choose"],
    ["status"],
    ["tasks", "gpqa:"],
    ["gc"],
    ["sql", "SELECT * FROM scores"],
]
# It runs in the release that is recorded, and in all later code.
DESCRIBE = """
import inspect, json
from typer.main import get_command
import evalsweep.orchestrator as api
from evalsweep.orchestrator.cli import app

def parameters(function):
    return [[p.name, p.kind.name, p.default is p.empty] for p in inspect.signature(function).parameters.values()]

functions = {"run": api.run, "Store": api.Store, "Sweep.load": api.Sweep.load}
functions |= {f"Store.{name}": value for name, value in vars(api.Store).items() if callable(value) and name[0] != "_"}
functions |= {"Session": api.Session, "EvalCallback": api.EvalCallback}
functions |= {f"Session.{name}": getattr(api.Session, name) for name in ("submit", "finish", "close")}
store = api.Store(".evalsweep")
tables = [store.scores(model="run"), store.samples(task="choose"), store.compare("run@1", "run@2"), store.runs()]
tables += [store.best(model="run", task="choose"), store.sql("SELECT * FROM scores")]
print(json.dumps({
    "flags": {
        name: {flag: [p.is_flag, p.multiple] for p in command.params for flag in p.opts + p.secondary_opts
               if flag[0] == "-"}
        for name, command in get_command(app).commands.items()
    },
    "names": dict.fromkeys(api.__all__, True),
    "settings": dict.fromkeys(api.Sweep.model_fields, True),
    "functions": {name: parameters(function) for name, function in functions.items()},
    "columns": [{field.name: str(field.type) for field in table.schema} for table in tables],
}))
"""


def write_users_folder():
    from support import tiny

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    for step in (1, 2):
        tiny.build_model(FOLDER / "run" / f"step_{step}", seed=step, **sizes)
    shutil.copytree(TESTS / "support" / "definitions", FOLDER / "definitions", ignore=shutil.ignore_patterns("__*"))
    tiny.write_sums(FOLDER / "data")
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    riddles = [{"Question": f"Riddle {n}?", "Correct Answer": "right", **wrong} for n in range(3)]
    files = {f"data/Idavidrein/gpqa/gpqa_{part}/train.jsonl": riddles for part in ("diamond", "main", "extended")} | {
        "data/Maxwell-Jia/AIME_2024/default/train.jsonl": [{"Problem": f"{n}+0?", "Answer": n} for n in (7, 8)],
        "data/math-ai/aime25/default/test.jsonl": [{"problem": f"{n}+0?", "answer": f"0{n}"} for n in (70, 80)],
        "data/HuggingFaceH4/MATH-500/default/test.jsonl": [{"problem": f"{n}/1?", "answer": f"{n}"} for n in (3, 4)],
        "chats.jsonl": [{"turns": [f"{n}+1?", "Again?"], "answer": n + 1} for n in range(2)],
        "choices.jsonl": [{"question": f"{n}+1?", "options": [n, n + 1], "answer": "B"} for n in range(3)],
    }
    for name, rows in files.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (FOLDER / "written.csv").write_bytes("question;answer\r\nCafé?;oui\r\nThé?;non\r\n".encode("cp1252"))
    (FOLDER / "sweep.yaml").write_text(json.dumps(SWEEP))


def record(commit, archive):
    FOLDER.mkdir()
    write_users_folder()
    with tempfile.TemporaryDirectory() as path:
        (package := Path(path, "evalsweep")).mkdir()
        (package / "__init__.py").touch()
        source = subprocess.check_output(["git", "archive", commit, "orchestrator", "workers", "tasks"])
        subprocess.run(["tar", "-x", "-C", package], input=source, check=True)
        Path(path, "sitecustomize.py").write_text("import platform\nplatform.node = lambda: 'node1'\n")

        def python(*arguments):
            env = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
            return json.loads(subprocess.check_output([sys.executable, *arguments], cwd=FOLDER, env=env))

        def command(*arguments):
            return python("-m", "evalsweep.orchestrator", *arguments)

        surface = {"run": command("run", "sweep.yaml", "--json")}
        surface["queries"] = [[query, command(*query, "--format", "json")] for query in QUERIES]
        surface["dry_run"] = command("run", "sweep.yaml", "--json", "--dry-run")
        surface["python"] = python("-c", DESCRIBE)
    (FOLDER / "surface.json").write_text(json.dumps(surface))
    shutil.rmtree(FOLDER / ".evalsweep" / "logs")
    shutil.make_archive(archive.removesuffix(".zip"), "zip", FOLDER)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    sys.path.insert(0, str(TESTS))
    record(*sys.argv[1:])
