"""A user's own file of questions."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalsweep.orchestrator import Sweep
from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions import documents, tables
from support import tiny
from support.direct import Asked

PAIRS = [("Bond's number?", "007"), ("Sodium, in capitals?", "NA"), ("Price of a café?", "1.50")]
CLEAN = 'question,answer\nBond\'s number?,007\n"Sodium, in capitals?",NA\nPrice of a café?,1.50\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
TABBED = "".join(f"{question}\t{answer}\n" for question, answer in [("Prompt", "TARGET"), *PAIRS])


@pytest.fixture
def read(tmp_path):
    def read(name, content, answers=None, encoding=None, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return documents.read(str(tmp_path / name), columns, answers, encoding).docs

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", CLEAN),
        ("q.csv", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("q.csv", CLEAN.replace("\n", "\r").encode("cp1252")),
        ("q.csv", CLEAN.encode("utf-16-be")),
        ("q.txt", TABBED.encode("utf-16")),
        ("q.CSV", "sep=;\nMy questions, v2;\n\n" + TABBED.replace("\t", " ; ") + ";\n\n"),
        ("q.csv", CLEAN.replace("é", "e\u0301").replace("question,answer", "Q, A,") + "Q,A,\n"),
        ("q.tsv", f"```tsv\n{TABBED}```\n"),
        ("q.json", json.dumps(RECORDS, indent=2).replace('"1.50"', "1.50")),
        ("q.json", json.dumps({"version": 1, "data": RECORDS})),
        ("q.json", json.dumps(dict(zip(("question", "answer"), zip(*PAIRS, strict=True), strict=True)))),
        ("q.jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig")),
    ],
    ids=range(12),
)
def test_files_as_people_save_them_give_the_same_questions(read, name, content):
    assert [(doc["prompt"], doc["answer"]) for doc in read(name, content)] == [
        (f"Question: {question}\nAnswer:", answer) for question, answer in PAIRS
    ]


def test_parquet_and_columns_named_by_hand(read, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "saved")
    assert read("q.parquet", (tmp_path / "saved").read_bytes()) == read("q.csv", CLEAN)
    renamed = CLEAN.replace("question,answer", "Frage,Lösung")
    assert read("q.csv", renamed, question="frage", answer="Lösung") == read("q.csv", CLEAN)
    assert read("q.csv", "q,a\nСтолица?,Москва".encode("cp1251"), encoding="cp1251")[0]["answer"] == "Москва"  # noqa: RUF001
    assert len(read("q.tsv", 'q\ta\n"To be\tx\nOr?\ty\nHow long is 5"\tz')) == 3
    assert read("q.csv", "q,a\nCapital?,\"['Paris', 'Lutetia']\"")[0]["accepted"][:2] == ["Paris", "Lutetia"]
    assert "B. 1.50" in read("q.csv", "q,choices,answer\nPrice?,\"['free', 1.50]\",B")[0]["prompt"]
    assert read("q.tsv", 'q\ta\n"Hi" means?\thello')[0]["prompt"] == 'Question: "Hi" means?\nAnswer:'


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("q.csv", "question,C,a,b,d,answer\nSky?,blue,red,NA,,c", {}),
        ("q.csv", "Question,Option 1,Option 2,Option 3,Correct Answer\nSky?,red,NA,blue,Blue", {}),
        ("q.csv", "question,choices,answer\nSky?,red|NA|blue,(C)", {}),
        ("q.csv", "question,choices,answer\nSky?,\"['red', 'NA', 'blue']\",3", {}),
        ("q.csv", "question,x,y,z,answer\nSky?,red,NA,blue,C. blue", {"choices": "x,y,z"}),
        ("q.jsonl", '{"question": "Sky?", "options": ["red", "NA", "blue"], "label": 2}', {"answers": "from0"}),
        ("q.json", '{"q": "Sky?", "choices": {"text": ["red", "NA", "blue"], "label": [7, 8, 9]}, "gold": 9}', {}),
    ],
    ids=range(7),
)
def test_choices_and_their_answer_are_found(read, name, content, settings):
    prompt = "Question: Sky?\nA. red\nB. NA\nC. blue\nAnswer:"
    assert read(name, content, **settings) == [{"prompt": prompt, "letters": ["A", "B", "C"], "right": 2}]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("q.csv", "question,A,B,C,answer\nSky?,red,blue,green,1", "could mean 'blue' or 'red'.\n.* from0 or .* from1"),
        ("q.csv", "question,A,B,answer\nBlood?,B,A,A", "ambiguous.*\n.*--answers text or --answers letter"),
        ("q.csv", "question,A,B,answer\nSky?,red,blue,B\nSea?,x,y,E", "line 3, has the answer 'E', which is not one"),
        ("q.csv", "question,A,B,C,answer\nSky?,red,,blue,C", "an empty choice"),
        ("q.csv", "question,label,target\nSky?,x,y", "in 'label' or in 'target'.\nName one: --column answer="),
        ("q.csv", "Frage,Antwort\nSky?,blue", "Its columns are Frage, Antwort"),
        ("q.csv", "question,answer,answer\nSky?,a,b", "two columns named 'answer'"),
        ("q.csv", "question,answer\nSky, today?,blue", "line 2, has 3 fields"),
        ("q.csv", 'question,answer\n"Sky?,blue\nSea?,green', "line 2, has a quote"),
        ("q.csv", "title\nquestion,answer\nSky?,blue\nSea?,", "line 4, has no answer"),
        ("q.csv", "question,A,B,B,answer\nSky?,a,b,c,B", "two columns named 'B'"),
        ("q.csv", "question,x1,x2,answer\nSky?,red,blue,B", "letters for answers"),
        ("q.csv", "question,answer\n", "has no questions"),
        ("q.csv", "", "has no questions"),
        ("q.jsonl", "\ufeff", "has no questions"),
        ("q.csv", "q,a\nx,\u041c\u043e\u0441\u043a\u0432\u0430".encode("cp1251"), "line 2, is not UTF-8"),
        ("q.jsonl", '{"q": "a", "a": "b"}\n{"q": "a", ', "line 2, is not valid JSON"),
        ("q.json", '{"q": "a", "a": "b", "a": "c"}', "the key 'a' twice"),
        ("q.json", "[" * 100_000, "nested over 32 deep"),
        ("q.json", "[" * 40 + "]" * 40, "nested over 32 deep"),
        ("q.parquet", "not parquet", "cannot be read as parquet"),
    ],
    ids=range(21),
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(read, name, content, expected):
    with pytest.raises(InputError, match=expected):
        read(name, content)


def test_file_without_a_header_keeps_its_first_row_and_says_how_it_was_read(read, tmp_path):
    rows = 'Which is written to?,input,output,neither,B\n"Sky, today?",red,NA,blue,C\n'
    assert read("q.csv", rows) == read("headed.csv", f"question,A,B,C,answer\n{rows}")
    assert "without a header" in documents.read(str(tmp_path / "q.csv"), {}, None, None).notices[0]
    with pytest.raises(InputError, match="no header, number them"):
        read("q.csv", "1,Which is a fish?,oak,trout,B\n2,Which is a tree?,oak,trout,A")
    bare = TABBED.partition("\n")[2]
    with pytest.raises(InputError, match="no header, number them: --column question=1 --column answer=2"):
        read("q.tsv", bare)
    assert read("q.tsv", bare, question="1", answer="2") == read("q.csv", CLEAN)
    assert read("q.csv", CLEAN.replace("question,answer", "0,1"), question="0", answer="1") == read("q.csv", CLEAN)


def test_instruction_is_asked_with_its_input_and_other_columns_can_be_joined(read):
    docs = read("q.csv", "input,instruction,output\nPeru,Name its capital.,Lima\n,Name a fish.,cod")
    assert [doc["prompt"] for doc in docs] == [
        "Question: Name its capital.\n\nPeru\nAnswer:",
        "Question: Name a fish.\nAnswer:",
    ]
    with pytest.raises(InputError, match="with both: --column question=prompt,query"):
        read("q.csv", "prompt,query,response\na,b,c")
    assert "a\n\nb" in read("q.csv", "prompt,query,response\na,b,c", question="prompt,query")[0]["prompt"]


def test_every_column_that_is_left_out_is_named_unless_it_only_numbers_the_rows(tmp_path):
    (tmp_path / "q.csv").write_text(
        ",id,task_id,grid,system,Unnamed: 5,question,answer\n0,a,b,1 2,Be brief,hint,Sum?,3"
    )
    (notice,) = documents.read(str(tmp_path / "q.csv"), {}, None, None).notices
    assert "column(s) grid, system, Unnamed: 5." in notice


TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Sky?"), ("assistant", "blue")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES},
        MESSAGES,
        {"id": 1, "conversations": [{"from": SHAREGPT[role], "value": text} for role, text in TURNS]},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
        {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]},
        {"prompt": MESSAGES[:-1], "reward_model": {"style": "rule", "ground_truth": "blue"}},
        {"input": MESSAGES[:-1], "ideal": "blue"},
        {"chosen": MESSAGES, "rejected": MESSAGES[:3]},
        {"prompt": "Hi", "messages": MESSAGES},
        {"messages": json.dumps(MESSAGES)},
        {"messages": [*MESSAGES[:-1], {"role": "assistant", "content": "<think>Red?</think>\n\nblue"}]},
    ],
    ids=range(11),
)
def test_conversation_is_asked_as_its_turns_and_its_last_turn_is_the_answer(read, tmp_path, row):
    read("talk.jsonl", f"{json.dumps(row)}\n" * 2)
    asked = Asked(tmp_path / "talk.jsonl", tiny.build_tokenizer(), None)
    expected = "<s>[system] Be brief.\n[user] Hi\n[assistant] Hello\n[user] Sky?\n[assistant] "
    assert [sample.requests[0].prompt for sample in asked.samples] == [expected] * 2
    assert asked.score(["Blue."], ["Hello"])["exact_match"].value == 0.5


def test_columns_beside_a_conversation_do_not_take_its_place_unasked_nor_it_theirs(read):
    labelled = json.dumps({"messages": MESSAGES, "label": "weather"})
    with pytest.raises(InputError, match=r"or for that turn --column answer=$"):
        read("q.jsonl", labelled)
    assert read("q.jsonl", labelled, answer="")[0]["answer"] == "blue"
    assert read("q.jsonl", json.dumps(RECORDS[0] | {"messages": MESSAGES})) == read("q.csv", CLEAN)[:1]


def test_conversation_takes_examples_and_an_instruction_and_is_a_transcript_without_a_template(read, tmp_path):
    read("talk.json", json.dumps([{"messages": MESSAGES[:3]}, {"messages": MESSAGES[3:]}]))
    asked = Asked(tmp_path / "talk.json", tiny.build_tokenizer(), None, chat=False, fewshot=1, system="Go.")
    expected = "System: Go.\n\nBe brief.\nUser: Sky?\nAssistant: blue\nUser: Hi\nAssistant:"
    assert asked.samples[0].requests[0].prompt == expected
    for turns, cause in ((MESSAGES[:2], "does not end with"), ([{"role": "tool", "content": "1"}], "turn of 'tool'")):
        with pytest.raises(InputError, match=f"record 2, .*{cause}"):
            read("talk.json", json.dumps([{"messages": MESSAGES}, {"messages": turns}]))


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)),
        "a: &a [*a]\n",
        "a: " + "[\n" * 100_000,
    ],
    ids=["aliases", "merges", "a loop", "depth"],
)
def test_yaml_that_would_grow_without_bound_is_refused_as_a_task_an_include_and_a_sweep(tmp_path, text):
    (tmp_path / "bomb.yaml").write_text(f"task: bomb\n{text}")
    (tmp_path / "outer.yaml").write_text("task: outer\ninclude: bomb.yaml")
    for load in (Catalog().resolve, Sweep.load):
        with pytest.raises(InputError, match="which is the limit"):
            load(str(tmp_path / "bomb.yaml"))
    with pytest.raises(InputError, match="which is the limit"):
        Catalog([tmp_path]).resolve("outer")


def test_files_beyond_the_limits_are_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as huge:
        huge.truncate(tables.MOST_BYTES * 100)
    with pytest.raises(InputError, match="over the limit of 256 MiB"):
        Catalog().resolve(str(tmp_path / "huge.csv"))


def test_sweep_file_as_people_save_it(tmp_path):
    text = 'checkpoints: [run]\r\ntasks: [{name: a, fewshot: "5", limit: "0.5"}]\r\nsystem: Réponds\r\n'
    (tmp_path / "sweep.yaml").write_bytes(text.encode("utf-16-le"))
    sweep = Sweep.load(tmp_path / "sweep.yaml")
    assert (sweep.tasks[0].fewshot, sweep.tasks[0].limit, sweep.system) == (5, 0.5, "Réponds")
    (tmp_path / "sweep.yaml").write_bytes(text.encode("cp1252"))
    with pytest.raises(InputError, match="line 3, is not UTF-8"):
        Sweep.load(tmp_path / "sweep.yaml")


def test_written_answers_are_compared_as_typed(read, tmp_path):
    read("gsm8k.csv", CLEAN)
    asked = Asked(tmp_path / "gsm8k.csv", tiny.build_tokenizer(), None, fewshot=2)
    assert asked.task.name == "gsm8k.csv"
    prompt = asked.samples[0].requests[0].prompt
    assert "Answer: NA\n\n" in prompt and "Answer: 1.50\n\n" in prompt and "007" not in prompt
    for texts, expected in (
        ([" 007\nMore", " na.", "1.50"], (1, 1)),
        (["7", "nan", "1.5"], (0, 0)),
        (["It is 007.", "NAB", "1.505"], (0, 1 / 3)),
    ):
        assert tuple(score.value for score in asked.score(*([text] for text in texts)).values()) == expected


@pytest.mark.slow
def test_file_is_swept_without_a_definition_and_a_change_of_form_computes_nothing(user, model):
    file = user.folder / "colours.csv"
    file.write_text("question,A,B,answer\nSky?,red,blue,B\nCafé?,brown,blue,A\n")
    (user.folder / "facts.csv").write_text(CLEAN)
    arguments = ("-c", model, "-t", "colours.csv,facts.csv", "--engine", "hf", "--gen", "max_gen_toks=8")
    first = user.run(*arguments)
    assert {(row["task"], row["metric"], row["n"]) for row in first["scores"]} == {
        ("colours", "acc", 2),
        ("facts", "exact_match", 3),
        ("facts", "contains", 3),
    }
    file.write_bytes("Quiz\r\nPrompt;Options;Label\r\nSky?;red|blue;1\r\nCafé?;brown|blue;0\r\n".encode("cp1252"))
    again = user.call("run", *arguments, "--json")
    assert json.loads(again.stdout)["scores"] == first["scores"] and "read as Windows-1252" in again.stderr
