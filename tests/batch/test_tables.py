"""`lockstep batch --prompt`."""

import contextlib
import csv
import datetime
import decimal
import functools
import io
import json
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep import LockstepError, SamplingParams
from lockstep.base.errors import IncompleteError
from lockstep.cli import app
from lockstep.loading.starting import load_weights, start_here
from lockstep.tools.batch import answering
from lockstep.tools.batch.job import Answers
from lockstep.tools.batch.records import Origin, Record, Reply
from lockstep.tools.batch.tables.question import Question
from lockstep.tools.batch.tables.running import run_table

ROWS = [["id", "text"], ["007", 'a "b", c;\nd'], ["1,5", " é {id}"]]
PLAIN = 'id,text\n007,"a ""b"", c;\nd"\n"1,5", é {id}\n'
ORIGIN = Origin(model="m", fingerprint="fp", max_context=9, seed=0, date=datetime.date(2026, 1, 2))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def echo(job, lines):
    """A runner whose answer is the prompt."""

    def record(line):
        if line.problem:
            return Record(line.id, line.custom_id, None, line.problem, ORIGIN).text()
        body = {"choices": [{"message": json.loads(line.body)["messages"][-1]}]}
        return Record(line.id, line.custom_id, Reply(200, "", body), None, ORIGIN).text()

    yield Answers(ORIGIN, map(record, lines))


def echoed(data, target="out.jsonl", prompt="{text}", source="in.csv", flags=None, **options):
    if isinstance(data, pa.Table):
        pq.write_table(data, source)
    else:
        Path(source).write_bytes(data.encode() if isinstance(data, str) else data)
    run_table("m", Path(source), Path(target), Question(prompt), flags or {}, echo, **options)
    return Path(target).read_bytes()


def objects(data):
    return [json.loads(line) for line in data.splitlines()]


def cells(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter))


def saved(delimiter, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(ROWS)
    return text.getvalue()


@pytest.fixture
def batch(tiny_model, monkeypatch):
    def start(name, options, *_):  # a thread is quicker to start than a process
        return start_here(functools.partial(load_weights, name), options)

    monkeypatch.setattr(answering, "start_in_worker", start)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    model = str(tiny_model("llama"))
    return lambda *arguments: app(["batch", model, *arguments], standalone_mode=False)


def test_each_row_gets_its_chats_answer_and_a_failed_one_is_reported(batch, llm):
    texts = ["one", "<|im_end|> {text}", "long " * 900]
    Path("in.csv").write_text("id;text\n" + "".join(f"{i};{x}\n" for i, x in enumerate(texts)))
    flags = ["--system", "Be brief.", "--temperature", "0", "--max-tokens", "6"]
    cause = "3 rows in out.jsonl; .*1 failed, the first on line 4: .*out.jsonl.records has each"
    with pytest.raises(IncompleteError, match=cause):
        batch("in.csv", "out.jsonl", "--prompt", "{{{id}}} {text}", *flags)
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"{{{i}}} {texts[i]}"}] for i in range(2)]
    answers = [x.text for x in llm.chat(chats, SamplingParams(temperature=0, max_tokens=6))]
    assert objects(Path("out.jsonl").read_bytes()) == [
        {"id": str(i), "text": texts[i], "answer": x} for i, x in enumerate([*answers, None])
    ]


def test_a_schema_gives_the_answers_form(batch):
    Path("in.csv").write_text("text\none\ntwo\n")
    Path("form.json").write_text(schema := '{"enum": [[1], [2]]}')
    for target, given in [("a.csv", "form.json"), ("b.csv", schema)]:
        batch("in.csv", target, "--prompt", "{text}", "--json-schema", given)
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes()
    assert [json.loads(x) in ([1], [2]) for _, x in cells(Path("a.csv").read_bytes())[1:]] == [1, 1]
    with pytest.raises(LockstepError, match="--json-schema is for a table, and needs --prompt"):
        batch("in.csv", "c.csv", "--json-schema", schema)
    with pytest.raises(LockstepError, match=r"^in the schema .* cannot enforce"):
        batch("in.csv", "c.csv", "--prompt", "{text}", "--json-schema", '{"uniqueItems": true}')
    assert list(Path().glob("c.*")) == []


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_run_goes_on_to_the_same_bytes_from_wherever_a_kill_left_it(batch, name):
    Path("in.csv").write_text("text\n" + "the same\n" * 5)
    arguments = "in.csv", name, "--prompt", "{text}", "--max-tokens", "5"
    batch(*arguments, "--seed", "3")
    target, records = Path(name), Path(f"{name}.records")
    whole, recorded = target.read_bytes(), records.read_bytes()
    assert len({x["response"]["body"]["seed"] for x in objects(recorded)}) == 5
    for size in (len(recorded) // 2, len(recorded)):
        target.unlink()
        records.write_bytes(recorded[:size])
        Path(f"{name}.records-tmp").write_bytes(whole[:9])
        batch(*arguments)
        assert (target.read_bytes(), records.read_bytes()) == (whole, recorded)
    assert sorted(x.name for x in Path().iterdir()) == ["in.csv", name, records.name]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        *map(saved, ",;\t|"),
        saved(";", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        saved("\t").encode("utf-16"),
        saved(",", lineterminator="\r", quoting=csv.QUOTE_ALL),
        "sep=;\r\n" + saved(";"),
        "\n" + saved(";").replace("\r\n", ";;\r\n") + ";;;\r\n\r\n",
        'id, text\n007, "a ""b"", c;\nd"\n"1,5", " é {id}"',
        "".join(json.dumps(dict(zip(ROWS[0], x, strict=True))) + "\r\n" for x in ROWS[1:]),
        pa.table({"id": ["007", "1,5"], "text": [x for _, x in ROWS[1:]]}),
    ],
    ids=lambda _: "",
)
def test_every_usual_way_to_save_a_table_gives_the_same_rows(data):
    assert objects(echoed(data)) == [{"id": x, "text": y, "answer": y} for x, y in ROWS[1:]]


def test_csv_keeps_its_delimiter_its_mark_and_its_cells():
    data = echoed(saved(";").encode("utf-8-sig"), "out.csv")
    assert data.startswith("\ufeffid;text;answer\r\n".encode())
    assert cells(data, ";")[1:] == [[*row, row[1]] for row in ROWS[1:]]
    assert cells(echoed("text\nHello, you\n", "one.csv"))[1] == ["Hello, you"] * 2
    assert cells(echoed("a, b\n1, 2\n", "name.tsv", "{a, b}"), "\t")[1] == ["1, 2"] * 2


def test_an_answer_in_csv_is_never_a_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", " \n=1", "\tx", "\rx", "-1\n"]
    others = ["-5", "-0.5", "a=b", "'", "a\rb"]
    data = "".join(json.dumps({"text": x}) + "\n" for x in formulas + others)
    expected = [[x, f"'{x}"] for x in formulas] + [[x, x] for x in others]
    assert cells(echoed(data, "out.csv"))[1:] == expected
    assert [x["answer"] for x in objects(echoed(data))] == formulas + others


def test_json_keeps_its_digits_and_a_row_without_the_cell_fails_alone():
    data = '{"n":1.10,"text":[1, "é"]}\n{"text":null,"more":true}\n{"n":2}\n'
    assert echoed(data).decode().splitlines() == [
        '{"n":1.10,"text":[1, "é"],"answer":"[1, \\"é\\"]"}',
        '{"text":null,"more":true,"answer":""}',
        '{"n":2,"answer":null}',
    ]
    error = objects(Path("out.jsonl.records").read_bytes())[2]["error"]
    assert (error["code"], error["line"]) == ("missing_cell", 3)
    assert cells(echoed(data, "out.csv"))[::2] == [
        ["n", "text", "more", "answer"],
        ["", "", "true", ""],
    ]


def test_parquet_keeps_its_types_across_batches():
    count = 1100
    table = pa.table(
        {
            "text": pa.array(map(str, range(count))).dictionary_encode(),
            "time": pa.array([1] * count, pa.timestamp("ns")),
            "share": pa.array([0.1] * count, pa.float32()),
            "price": [decimal.Decimal("1.10")] * count,
            "tags": [["a"]] * count,
            "picture": [b"\xff"] * count,
        }
    )
    echoed(table, "out.parquet", "{text} {time} {share} {price} {tags}")
    written = pq.read_table("out.parquet")
    assert written.drop_columns("answer").schema == pq.read_schema("in.csv")
    assert written["time"].equals(table["time"])
    assert written["picture"].equals(table["picture"])
    assert written["answer"].to_pylist() == [
        f'{x} 1970-01-01 00:00:00.000000001 0.1 1.10 ["a"]' for x in range(count)
    ]
    echoed('{"text":"a","n":1}\n' * count + '{"text":"b","n":0.5,"late":[1]}', "new.parquet")
    last = pq.read_table("new.parquet").to_pylist()[-1]
    assert last == {"text": "b", "n": 0.5, "late": [1], "answer": "b"}


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ("", {}, "has no rows"),
        ("id,text\n", {}, "has no rows"),
        ("id;Text\n1;a\n", {}, "has no column 'text', only 'id', 'Text'"),
        ("A title\nid,text\n1,a\n", {}, "only 'A title'; a CSV file's first line must name"),
        ("text,a;text\n1,2;3\n", {}, "could be parted by ',' or by ';'"),
        ("text,text\n1,2\n", {}, "has 2 columns named 'text'"),
        ("text,answer\n1,2\n", {}, "has a column 'answer'; give --answer-column"),
        ('id,text\n1,"a\nb"\n2,c,d\n', {}, "line 4 of in.csv has 3 cells, and the header has 2"),
        ('id,text\n1,"a\n2,b\n', {}, "the row on line 2 of in.csv is not valid CSV"),
        ('id,text\n1,"a" b\n', {}, r"line 2 .*\(text follows a quote\)"),
        ("id,text\n1,é\n".encode("cp1252"), {}, "is not valid UTF-8"),
        ("text\n" + "x" * 99, {"flags": {"max_body_size": 50}}, "line 2 .* more than 50 char"),
        ('{"text":"a"}\n[1]\n', {}, "on line 2 of in.csv, the line is not a JSON object"),
        ('{"text":"a"}\n{"text":1}\n', {"target": "out.parquet"}, "'text' fits no one type"),
        (pa.table({"text": ["a"], "x": [b"\xff"]}), {}, "'x' of in.csv has no form as text"),
        (b"PAR1 cut short", {}, "cannot read in.csv"),
        (b"PK\x03\x04", {}, "or a spreadsheet"),
        (PLAIN, {"prompt": "text"}, "--prompt names no column"),
        (PLAIN, {"prompt": '{text} as {"a": 1}'}, "takes {{ and }} for plain braces"),
        (PLAIN, {"target": "out.xlsx"}, "must end in .csv"),
        (PLAIN, {"target": "in.csv"}, "in.csv exists, and no run began it"),
    ],
    ids=lambda _: "",
)
def test_a_bad_table_is_refused_before_any_work(data, options, cause):
    with pytest.raises(LockstepError, match=cause):
        echoed(data, **options)
    assert list(Path().iterdir()) == [Path("in.csv")]


def test_an_output_is_replaced_only_if_nothing_in_it_is_lost():
    Path("in.csv").touch(0o600)
    first = echoed("text,answer\na,1\n", "out.csv", column="new")
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600
    longer = "text,answer\na,1\nb,2\n"
    assert echoed(longer, "out.csv", column="new") == first + b"b,2,b\r\n"
    with pytest.raises(
        LockstepError, match=r"does not answer line 2 of in\.csv \(with this prompt"
    ):
        echoed(longer, "out.csv", "Say {text}", column="new")
    Path("out.csv").write_text("edited")
    with pytest.raises(LockstepError, match="differs from the new table, and is left as it is"):
        echoed(longer, "out.csv", column="new")
    assert Path("out.csv").read_text() == "edited"
