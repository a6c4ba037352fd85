"""One table, saved in the ways that people and programs save it."""

import csv
import gzip
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tests.text.tables import Table

CLEAN = "id,name,price\n1,Zoë,12.5\n2,Ré,-1300.25\n3,Al,4\n"
VALUES = {"id": [1, 2, 3], "name": ["Zoë", "Ré", "Al"], "price": [12.5, -1300.25, 4.0]}
HEADER, BODY = CLEAN.split("\n", 1)
SAME = {
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian, unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "no final line end": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n\n",
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "all quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',
    "spaces": CLEAN.replace(",", " ,\t ").replace("Al", '"Al"').replace('\t "', ' "'),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters in the body": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing delimiters in the header": HEADER + ",,\n" + BODY,
    "comments": "# made by a script, at noon, today\n#\n" + CLEAN + "# end\n",
    "repeated header": CLEAN.replace("\n2", f"\n{HEADER}\n2"),
}
TITLED = {
    "title": "Prices\n",
    "title and empty row": "Prices, spring 2024\n\n",
    "title padded by a spreadsheet": "Prices,,\n,,\n",
    "details": "Exported,2024-01-01\nBy,shop\nRows,3\n\n",
}


@pytest.mark.parametrize("name", SAME)
@pytest.mark.usefixtures("tiny_blocks")
def test_ordinary_forms_give_the_same_table(read, name):
    table = read(SAME[name])
    assert table == VALUES
    assert table.types == {"id": "int64", "name": "string", "price": "float64"}
    assert not any(field.nullable for field in table.schema.values())


@pytest.mark.parametrize("name", TITLED)
def test_lines_above_the_header_are_skipped_with_a_note(read, name):
    lines = TITLED[name].count("\n")
    with pytest.warns(UserWarning, match=f"skip_rows={lines}"):
        assert read(TITLED[name] + CLEAN) == VALUES
    assert read(TITLED[name] + CLEAN, skip_rows=lines) == VALUES


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        (CLEAN + "Total,,-1283.75\n", "skip_footer", 1),
        (CLEAN + "\nSource: the shop,,\n,,\n", "skip_footer", 1),
        (CLEAN + "Source: the shop", "skip_footer", 1),
        (f"{HEADER}\n-,,EUR\n{BODY}", "header_rows", 2),
        (f"{HEADER}\n-,-,-\n{BODY}", "header_rows", 2),
        (f"Item,Item,Money\n{CLEAN}", "skip_rows", 1),
        (f"n,item,cost\n7,Bo,1\n\n{CLEAN}", "skip_rows", 3),
        (CLEAN.encode("mac_roman"), "encoding", "mac_roman"),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(read, content, option, value):
    with pytest.raises(tw.FormatError, match=rf"table\.csv.*{option}=.*") as refusal:
        read(content)
    assert repr(value) in str(refusal.value)
    assert read(content, **{option: value}) == VALUES


def test_windows_text_is_read_with_a_note(read):
    with pytest.warns(UserWarning, match="encoding="):
        assert read(CLEAN.encode("cp1252")) == VALUES
    with pytest.warns(UserWarning, match="encoding="):
        assert read("a\nAtenção 20 °C\n€ 5 µm x\n".encode("cp1252"))["a"][0] == "Atenção 20 °C"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Москва", "cp1251"),
        ("男", "gb18030"),
        ("東京", "cp932"),
        ("서울", "cp949"),
        ("Łódź", "cp1250"),
    ],
)
def test_other_scripts_need_their_encoding(read, text, encoding):
    content = f"id,city\n1,x\n2,{text}\n".encode(encoding)
    with pytest.raises(tw.FormatError, match=rf"Line 3 .*'{encoding}'"):
        read(content)
    assert read(content, encoding=encoding)["city"] == ["x", text]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (CLEAN[:-4], "Line 4 .* cut short"),
        ("name,price\nA,1,5\nB,2,25\n", "Line 2 .* needs quotes"),
        (CLEAN + '4,"Bo', "line 5 .* never closes"),
        (CLEAN + "4,Smith, J,2\n", "Line 5 .* needs quotes"),
        ("a,b\n1,Zoë".encode()[:-1], "not utf-8"),
        (CLEAN.encode() + b"4,\xe9x,1\n", "Line 5 .* not utf-8"),
        (CLEAN.encode("utf-16")[:-1], "not utf-16"),
        (SAME["gzip"][:-9], "cut short"),
        (b"PK\x03\x04\x14\0", "workbook"),
        (b"<!DOCTYPE html>\n<p>Sign in</p>", "web page"),
        (np.random.default_rng(0).bytes(5000), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_cut_damaged_and_mislabelled_files_are_named(read, content, cause):
    with pytest.raises(tw.FormatError, match=cause) as refusal:
        read(content)
    assert "table.csv" in str(refusal.value)


def test_a_row_without_an_end_is_refused(read):
    with pytest.raises(tw.FormatError, match="64 MiB"):
        read(gzip.compress(b"a" * (70 << 20), 1))


def test_short_rows_are_padded_on_request(read):
    assert read("a,b,c\n1,2,3\n4\n5,6,7\n", pad_rows=True)["c"] == [3, None, 7]


def test_a_table_without_a_header_loses_no_row(read):
    with pytest.warns(UserWarning, match="header_rows=1"):
        assert read("5.1,setosa\n4.9,virginica\n") == {
            "column_1": [5.1, 4.9],
            "column_2": ["setosa", "virginica"],
        }
    with pytest.warns(UserWarning, match="header_rows=1"):
        assert read("1,5;2,5\n3,5;4,5\n")["column_2"] == [2.5, 4.5]
    assert read("a,b\nc,d\n", header_rows=0)["column_1"] == ["a", "c"]


def test_headers_that_are_numbers(read):
    assert read("land,2019,2020\nCH,1.5,2\nFR,3,4\n")["2020"] == [2, 4]
    frame = pd.DataFrame([[5, 6], [7, 8]])
    assert read(frame.to_csv()) == {"column_1": [0, 1], "0": [5, 7], "1": [6, 8]}
    with pytest.raises(tw.FormatError, match="header_rows=1 or header_rows=0"):
        read(frame.to_csv(index=False))


def test_files_from_numpy_and_r(read):
    text = io.StringIO()
    np.savetxt(text, [[1.5, 2], [3, 4]], header="made by numpy")
    with pytest.warns(UserWarning, match="no header"):
        assert read(text.getvalue(), "a.txt") == {"column_1": [1.5, 3], "column_2": [2, 4]}
    table = read('"x"\t"y"\n"r1"\t1\tNA\n"r2"\t2\t0.5\n')
    assert table == {"column_1": ["r1", "r2"], "x": [1, 2], "y": [None, 0.5]}


def test_names_become_tensor_names(read, db):
    table = read('km/h,,a, a ,a_2,"two\nlines",..\n1,2,3,4,5,6,7\n')
    assert list(table) == ["km_h", "column_2", "a", "a_3", "a_2", "two lines", "column_7"]
    db.ingest(table.path)
    assert dict(db["km_h"].attrs) == {"header": "km/h"}


def test_one_column(read):
    with pytest.warns(UserWarning, match="skip_rows=2"):
        assert read("Guests\n\nname\nAl\n") == {"Guests": ["name", "Al"]}
    assert read("text\nwell, yes\nno\nmaybe; so\n")["text"] == ["well, yes", "no", "maybe; so"]
    assert read('x\n1\n""\n\n3\n')["x"] == [1, None, 3]
    with pytest.raises(tw.FormatError, match="delimiter='tab'"):
        read("price\n1,5\n2,25\n")
    assert read("price\n1,5\n2,25\n", delimiter="tab")["price"] == [1.5, 2.25]


def test_quotes_inside_cells_are_text(read):
    assert read('a,b\n5" disk,1\n3" disk,2\n')["a"] == ['5" disk', '3" disk']
    assert read('a\tb\n"Hi" she said\t1\n')["a"] == ['"Hi" she said']
    stray = 'a\tb\n"Hi\t1\nthere"\t2\n'
    with pytest.raises(tw.FormatError, match=r"line 2 .* quote='none'"):
        read(stray)
    assert read(stray, quote="none") == {"a": ['"Hi', 'there"'], "b": [1, 2]}


@pytest.mark.usefixtures("tiny_blocks")
@given(
    texts=st.lists(
        st.text(" \t\r\n,;\"'#aé\0😀", min_size=1, max_size=12), min_size=1, max_size=20
    ),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_quoted_text_survives_any_block_boundary(read, texts, delimiter, ending):
    saved = io.StringIO()
    writer = csv.writer(
        saved, delimiter=delimiter, lineterminator=ending, quoting=csv.QUOTE_NONNUMERIC
    )
    writer.writerows([["before", "n", "after"], *([t, n, t] for n, t in enumerate(texts))])
    table = read(saved.getvalue(), quote='"', types={"before": "string", "after": "string"})
    assert table == {"before": texts, "n": list(range(len(texts))), "after": texts}


@pytest.mark.usefixtures("tiny_blocks")
def test_messages_count_lines_through_quotes_and_blocks(read):
    rows = "".join(f'{n},"a\r\nb"\r\n\r\n' for n in range(30))
    with pytest.raises(tw.FormatError, match="Line 92 "):
        read("n,t\r\n" + rows + "30,a,b\r\n")


def test_several_files_share_their_types(tmp_path):
    (tmp_path / "part-2.csv").write_text("a,b\n1,x\n")
    (tmp_path / "part-10.csv").write_text("b;a\ny;2,5\n")
    (tmp_path / "part-11.csv").write_text("")
    (tmp_path / "README.txt").write_text("About these files")
    assert Table(tmp_path) == {"a": [1.0, 2.5], "b": ["x", "y"]}
    (tmp_path / "part-12.csv").write_text("a,c\n1,2\n")
    with pytest.raises(tw.FormatError, match=r"part-12\.csv.*'b'"):
        Table(tmp_path)


@pytest.mark.usefixtures("tiny_blocks")
def test_rows_come_in_any_order_and_a_changed_file_is_noticed(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("n\n" + "".join(f"{n}\n" for n in range(100)))
    dataset = pickle.loads(pickle.dumps(tw.dataset(path)))
    assert dataset[[99, 0, 41, 0]]["n"].tolist() == [99, 0, 41, 0]
    path.write_text(path.read_text().replace("70", "71"))
    with pytest.raises(tw.StateError, match="changed"):
        dataset[[70]]


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "base64"},
        {"delimiter": "::"},
        {"decimal": ";"},
        {"dates": "dmy"},
        {"skip_rows": -1},
        {"types": {"id": "complex64"}},
        {"types": {"prize": "string"}},
    ],
    ids=str,
)
def test_bad_options_are_refused(read, options):
    with pytest.raises(tw.SchemaError):
        read(CLEAN, **options)
