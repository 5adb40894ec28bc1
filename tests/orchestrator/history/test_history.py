"""Tests the table and curves of `scores`, its filters, and `sql`."""

import pytest

from evalsweep.orchestrator import InputError, Store
from support.past import marks, remember
from support.user import ROOT, User

TASKS = [f"a_task_with_a_long_name_{number}" for number in range(7)]


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("history"), None)
    user.env["COLUMNS"] = "80"
    for day, step in enumerate((100, 200, 1000), 1):
        settings = {"tags": [f"day-{day}"], "date": 1767268800 + 86400 * (day - 1)}  # At noon, from 2026-01-01.
        remember(user, f"/runs/math/step_{step}", dict.fromkeys(TASKS, marks(day, 10 - day)), **settings)
    limited = {"n-samples": {TASKS[0]: {"original": 10, "effective": 4}}}
    remember(user, "/runs/math/step_200", {TASKS[0]: marks(3, 1)}, **limited)
    remember(user, "/runs/math/step_200", {TASKS[0]: marks(9, 1)}, config={"model": "vllm"})
    return user


@pytest.mark.parametrize(
    ("filters", "steps"),
    [
        ({"steps": "150:"}, {200, 1000}),
        ({"steps": (None, 200), "task": "*_6"}, {100, 200}),
        ({"tag": "day-[13]"}, {100, 1000}),
        ({"since": "2026-01-02", "until": "2026-01-02"}, {200}),
        ({"engine": "vllm"}, {200}),
        ({"checkpoint": "math@1*0"}, {100, 1000}),
        ({"checkpoint": "~nobody-here/\udcff"}, set()),
        ({"metric": "f1"}, set()),
    ],
)
def test_scores_are_filtered(user, filters, steps):
    assert set(Store(user.store).scores(**filters)["step"].to_pylist()) == steps


def test_table_fits_80_columns_and_keeps_unlike_results_apart(user):
    assert max(map(len, user.call("scores").stdout.splitlines())) <= 80
    assert user.call("scores", "-t", TASKS[0], "--format", "md").stdout.replace(TASKS[0], "T").splitlines() == [
        "| checkpoint | T (acc) | T (acc, limit 4) |",
        "| --- | --: | --: |",
        r"| math@100 (imported hf) | 0.1000 \[0.0179, 0.4042\] |  |",
        r"| math@200 (imported hf) | 0.2000 \[0.0567, 0.5098\] | 0.7500 \[0.3006, 0.9544\] |",
        r"| math@1000 (imported hf) | 0.3000 \[0.1078, 0.6032\] |  |",
        r"| math@200 (imported vllm) | 0.9000 \[0.5958, 0.9821\] |  |",
        "",
        "Brackets hold a 95% interval, where ± a standard error would mislead.",
    ]


def test_plot_has_a_chart_for_each_variant_and_a_curve_for_each_engine(user):
    lines = user.call("scores", "-t", TASKS[0], "--plot").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert [line for line in lines if line.startswith(TASKS[0])] == [f"{TASKS[0]}: acc", f"{TASKS[0]} (limit 4): acc"]
    assert "● math (imported hf): 0.3000 [0.1078, 0.6032] at step 1000" in lines
    assert sum("(imported vllm): 0.9000" in line for line in lines) == 1


def test_sql_reads_the_views(user):
    query = "SELECT step, max(value) AS top FROM scores, json_each(tags) AS tag WHERE tag.value = 'day-3' GROUP BY step"
    assert user.query("sql", query.replace("max(value)", "max(scores.value)")) == [{"step": 1000, "top": 0.3}]
    assert Store(user.store).sql("SELECT count(*) AS n FROM runs WHERE state = 'imported'").to_pylist() == [{"n": 5}]


def test_views_and_rows_have_the_documented_columns(user):
    store = Store(user.store)
    docs = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("results", "history", "statistics"))
    tables = [store.sql(f"SELECT * FROM {view} LIMIT 1") for view in ("scores", "samples", "runs")]
    tables += [store.compare("math@100", "math@1000"), store.best(engine="hf"), store.samples(), store.noise()]
    assert [name for table in tables for name in table.column_names if f"`{name}`" not in docs] == []


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM main.scores",
        "DROP VIEW scores",
        "SELECT 1; DELETE FROM results",
        "WITH gone AS (SELECT 1) DELETE FROM results",
        "PRAGMA query_only = OFF",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/other.db'",
        "SELECT * FROM journal",
        "SELEKT",
        "",
    ],
)
def test_sql_does_nothing_but_read_the_views(user, statement):
    with pytest.raises(InputError, match="Give one SELECT"):
        Store(user.store).sql(statement.format(folder=user.folder))
    assert Store(user.store).scores().num_rows == 23 and not (user.folder / "other.db").exists()
