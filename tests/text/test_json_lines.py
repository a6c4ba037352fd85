import json

import pytest

import tensorwell as tw

RECORDS = [
    {
        "id": 1,
        "x": 1,
        "s": " a ",
        "v": [1, 2],
        "t": [],
        "m": {"a": True},
        "o": [],
        "d": "2024-01-31",
    },
    {"id": 2**63 - 1, "x": 0.5, "s": "", "v": None, "t": [[1.5, 2]], "m": None, "o": [{"k": "é"}]},
    {"id": 3, "x": None, "s": "007", "v": [5, 6], "t": [[1, 2], [3, 4]], "o": [{"k": "z"}]},
]
VALUES = {
    "id": [1, 2**63 - 1, 3],
    "x": [1, 0.5, None],
    "s": [" a ", "", "007"],
    "v": [[1, 2], [None, None], [5, 6]],
    "t": [[], [[1.5, 2]], [[1, 2], [3, 4]]],
    "m.a": [True, None, None],
    "o.k": [[], ["é"], ["z"]],
    "d": ["2024-01-31", None, None],
}
SCHEMA = {
    "id": tw.Field("int64"),
    "x": tw.Field("float64", nullable=True),
    "s": tw.Field("string"),
    "v": tw.Field("int64", (2,), nullable=True),
    "t": tw.Field("float64", (None, 2)),
    "m.a": tw.Field("bool", nullable=True),
    "o.k": tw.Field("string", (None,)),
    "d": tw.Field("datetime64[D]", nullable=True),
}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(params=["one block", "a block for each row"])
def read_json(request, read):
    if request.param != "one block":
        request.getfixturevalue("tiny_blocks")
    return lambda content, **options: read(content, "table.jsonl", **options)


@pytest.mark.parametrize(
    "content",
    [
        lines(RECORDS),
        "\ufeff" + lines(RECORDS).replace("\n", "\r\n \r\n").rstrip(),
        lines(RECORDS).encode("utf-16"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2, ensure_ascii=False),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["lines", "windows", "utf-16", "array", "indented array", "indented objects"],
)
def test_keys_become_fields(read_json, content):
    table = read_json(content)
    assert table == VALUES
    assert table.schema == SCHEMA


def test_json_is_recognised_under_another_ending(read):
    assert read(lines(RECORDS), "table.txt") == VALUES


def test_a_long_array_is_read_in_pieces(read):
    records = [{"n": n, "s": "é" * 50} for n in range(30_000)]
    assert read(json.dumps(records, ensure_ascii=False), "a.jsonl")["n"] == list(range(30_000))


@pytest.mark.parametrize(
    "values",
    [
        [[1], 2],
        [2, [[]]],
        [[1], [[1]]],
        [[[1]], [1]],
        [[[1], [1, 2]]],
        [{}, {}],
        [{"a": 1}, "b"],
        [["p", "q"], "r"],
        [[{"a": [1]}, {"b": 2}], [{"a": [1, 2]}]],
        [[{"a": 1}, 2]],
        [{str(n): n for n in range(1001)}],
    ],
    ids=lambda values: str(values)[:24],
)
def test_a_key_with_no_array_form_is_kept_as_json(read_json, values):
    table = read_json(lines({"id": 1, "odd": value} for value in values))
    assert list(table) == ["id", "odd"]
    assert list(map(json.loads, table["odd"])) == values


@pytest.mark.parametrize(
    "values",
    [[[1, None], [2]], [[1.5, None], [None, 2.0], None], [["a", None], []], [[None], ["a", "b"]]],
)
def test_nulls_inside_lists_are_kept(read_json, db, values):
    table = read_json(lines({"x": value} for value in values))
    db.ingest(table.path)
    for source in table.path, db:
        rows = tw.dataset(source)[:]["x"].tolist()
        assert [None if row == [None, None] else row for row in rows] == values


def test_a_key_that_only_some_objects_of_a_list_have(read_json):
    chats = [[{"role": "a"}], [{"role": "b", "name": "n"}, {"role": "c"}], [], [{"role": "d"}] * 3]
    table = read_json(lines({"chat": chat} for chat in chats))
    assert table["chat.name"] == [[None], ["n", None], [], [None] * 3]
    assert table["chat.role"] == [["a"], ["b", "c"], [], ["d"] * 3]


def test_a_later_file_follows_a_tensor_of_json_text(read_json, db):
    first, second = [{"role": "a", "calls": [{"f": 1}]}, {"role": "b"}], [{"role": "c"}]
    for chat in first, second:
        db.ingest(read_json(lines([{"chat": chat}])).path, label="file")
    assert list(map(json.loads, db["chat"][:])) == [first, second]


@pytest.mark.parametrize(
    "cells", [["March 4, 1921"], ["31.01.2024"], ["2024-01-31", "N/A"], ["2024/1/2"]]
)
def test_strings_are_times_only_in_iso_8601(read_json, cells):
    assert read_json(lines({"x": cell} for cell in cells))["x"] == cells


def test_a_long_id_beside_a_fraction_is_not_rounded(read_json):
    ids = [2**60, 2**60 + 1, 2**61, 0.5]
    with pytest.warns(UserWarning, match="too long for a float"):
        assert read_json(lines({"id": each} for each in ids))["id"] == list(map(str, ids))


def test_the_rows_inside_one_object(read):
    content = '{"kind": "list", "items": [{"x": 1},\n{"x": 2}]}'
    with pytest.raises(tw.FormatError, match="records='items'"):
        read(content, "a.json")
    assert read(content, "a.json", records="items") == {"x": [1, 2]}


def test_strings_among_numbers(read_json):
    assert read_json(lines({"x": x} for x in [1, "n/a", "3"]))["x"] == [1, None, 3]
    with pytest.warns(UserWarning, match="'many' on line 3"):
        assert read_json(lines({"x": x} for x in [1, 2, "many"]))["x"] == ["1", "2", "many"]


def test_quoted_numbers_stay_strings(read_json):
    content = lines({"x": x} for x in ["1", "20"])
    with pytest.warns(UserWarning, match="'int64'"):
        assert read_json(content)["x"] == ["1", "20"]
    assert read_json(content, types={"x": "int16"})["x"] == [1, 20]


def test_large_integers_are_never_rounded(read_json):
    assert read_json(lines({"x": x} for x in [2**64 - 1, None]))["x"] == [2**64 - 1, None]
    with pytest.warns(UserWarning, match="64 bits"):
        assert read_json(lines({"x": x} for x in [2**64, 1]))["x"] == [str(2**64), "1"]


def test_half_a_surrogate_pair_is_replaced(read_json):
    assert read_json('{"s": "a\\ud83d"}')["s"] == ["a\ufffd"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"a": 1}\n\n{"a": 2', "Line 3 .* cut short"),
        ('{"a": 1}\n[1]\n', "Line 2 .* not a JSON object"),
        ('{"a": 1}\n{"a": 1,}\n', "Line 2 .* trailing comma"),
        ('{"a": 1}, {"a": 2}\n', "Line 1 .* not valid"),
        ('[{"a": 1}, {"a": 2}', "Object 3 .* cut short"),
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
        ("[]", "empty"),
    ],
    ids=lambda value: value[:16],
)
def test_damage_is_named(read_json, content, cause):
    with pytest.raises(tw.FormatError, match=cause) as refusal:
        read_json(content)
    assert "table.jsonl" in str(refusal.value)


def test_records_that_share_no_keys_are_refused(read):
    with pytest.raises(tw.FormatError, match="different keys"):
        read(lines({f"k{n}": n} for n in range(20_000)), "a.jsonl")


def test_an_import_stores_every_kind(tmp_path, db):
    path = tmp_path / "records.jsonl"
    path.write_text(lines(RECORDS))
    db.ingest(path)
    assert {name: tensor.field for name, tensor in db.tensors.items()} == SCHEMA
    assert all(db[name][:].tolist() == VALUES[name] for name in VALUES.keys() - {"d"})


@pytest.mark.parametrize(
    "text",
    [
        '{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}',
        '{\n "a": [1, 2],\n "b": [3, 4]\n}',
        '{"count": 2, "data": [{"a": 1}, {"a": 2}]}',
    ],
)
def test_a_table_in_one_object_is_not_taken_for_a_row(read, text):
    with pytest.raises(tw.FormatError, match="orient='records'"):
        read(text, "table.json")
    assert len(read(text, "table.jsonl").dataset) == 1
    assert len(read(f"[{text}]", "table.json").dataset) == 1
