"""Where pyarrow reads a block, the result is that of our own reader."""

import json
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorwell as tw
from tests.limits import set_limits
from tests.values.generated import meaning

CELLS = {
    "small": ["1", "20", "0"],
    "whole": ["1", "-20", "0", "300", "9007199254740993", "-9223372036854775808"],
    "fraction": ["1.5", "0.25", "-3.125", "1e-7", "7", "1.234"],
    "flag": ["true", "False", "TRUE"],
    "day": ["2024-01-31", "1999-12-01"],
    "time": ["2024-01-31 10:00:00", "2024-01-31T10:00", "2024-01-31T10:00:00.250"],
    "zoned": ["2024-01-31T10:00:00Z", "2024-01-31T10:00:00+02:00"],
    "text": ["x", "São Paulo", '"a, b"', '"say ""hi"""', '"two\nlines"', "NA"],
}
ODD_CELLS = [
    *[
        "",
        "",
        "NA",
        "nan",
        "007",
        "+5",
        "0x1F",
        " 4",
        "4 ",
        "1_000",
        "inf",
        '"12"',
        '""',
        '5"',
        "tRue",
    ],
    *[
        "18446744073709551615",
        "2024-02-30",
        "01/02/2024",
        "0001-01-01",
        '"a"b',
        "c0",
        "-0",
        "\ufeff1",
    ],
]
VALUES = {
    "small": [1, 20],
    "whole": [1, -20, 2**53 + 1],
    "fraction": [1.5, 2, -0.25],
    "flag": [True, False],
    "text": ["x", "", "é\n", "12"],
    "time": ["2024-01-31T10:00:00", "2024-01-31"],
    "list": [[1], [], [2, 3]],
    "pairs": [[[1.5, 2]], [], [[3, 4], [5, 6]]],
    "object": [{"a": 1, "b": "x"}, {"a": 2}],
    "objects": [[{"a": 1}], [], [{"a": 2}, {"a": 3}]],
}
ODD_VALUES = [
    None,
    None,
    2**64 - 1,
    0.5,
    "a",
    [None],
    [[]],
    {},
    "\udc80",
    "2024-02-30",
    float("nan"),
]


@st.composite
def tables(draw, usual, odd):
    choices = draw(st.sampled_from([sorted(usual), sorted(usual), ["fraction", "small"]]))
    kinds = draw(st.lists(st.sampled_from(choices), min_size=2, max_size=4))
    rows = draw(
        st.lists(st.tuples(*(st.sampled_from(usual[k]) for k in kinds)), min_size=25, max_size=40)
    )
    rows = list(map(list, rows))
    for _ in range(draw(st.integers(0, 3))):
        row = draw(st.sampled_from(rows[8:]))
        row[draw(st.integers(0, len(kinds) - 1))] = draw(st.sampled_from(odd))
    return rows


def outcome(path, monkeypatch, fewest):
    set_limits(monkeypatch, BLOCK_BYTES=150, _BYTES_PER_COLUMN=1, FEWEST_BYTES=fewest)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ds = tw.dataset(path)
            values = {name: meaning(rows) for name, rows in ds[:].items()}
        except tw.FormatError as error:
            return str(error)
    return ds.schema, values, tw.Loader(ds, 4, shuffle=tw.BlockShuffle(8)).state_dict()


def check(path, text):
    path.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as monkeypatch:
        assert outcome(path, monkeypatch, 0) == outcome(path, monkeypatch, 2**60)


thoroughly = settings(max_examples=150, suppress_health_check=list(HealthCheck))


@thoroughly
@given(tables(CELLS, ODD_CELLS), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_csv(tmp_path, rows, ending, data):
    header = [f"c{n}" for n in range(len(rows[0]))]
    extra = data.draw(st.sampled_from([[], [], [header], [[""]], [[""] * len(header)], [["1"]]]))
    lines = [header, *rows[:20], *extra, *rows[20:]]
    check(
        tmp_path / "t.csv",
        ending.join(map(",".join, lines)) + data.draw(st.sampled_from(["", ending])),
    )


@thoroughly
@given(tables(VALUES, ODD_VALUES), st.sampled_from(["", "", "\n", "{}\n", '{"new": 1}\n', "[]\n"]))
def test_json_lines(tmp_path, rows, extra):
    lines = [json.dumps({f"c{n}": v for n, v in enumerate(row)}) + "\n" for row in rows]
    check(tmp_path / "t.jsonl", "".join([*lines[:20], extra, *lines[20:]]))
