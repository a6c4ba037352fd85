"""Text that could be taken for something else: the right values, or a refusal with its option."""

import pytest

import tensorwell as tw


@pytest.mark.parametrize(
    ("content", "option", "expected"),
    [
        ("a,b\nx,y\na,b\n", {"repeated_header": "keep"}, ["x", "a"]),
        ("a,b\nx,y\na,b\n", {"repeated_header": "skip"}, ["x"]),
        ('a,b\n"101,202",x\n"303,404,505",y\n', {"decimal": "."}, [101202, 303404505]),
        ('a,b\n"1,2",x\n3,y\n', {"types": {"a": "string"}}, ["1,2", "3"]),
        ("a,b\n1,1,5\n2,2,5\n", {"row_names": True}, [1, 2]),
        ("a,2023\nx,4\ny,17\n", {"header_rows": 1}, ["x", "y"]),
        ("a,400,410\nx,0.1,0.2\ny,0.3,0.4\nz,0.5,0.6\n", {"header_rows": 1}, ["x", "y", "z"]),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_option(read, content, option, expected):
    with pytest.raises(tw.FormatError, match=f"{next(iter(option))}="):
        read(content)
    assert read(content, **option)["a"] == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("#tag,n\n#rain,12\n#snow,7\n", {"#tag": ["#rain", "#snow"], "n": [12, 7]}),
        ("#tag,w\n#rain,wet\nsun,dry\n", {"#tag": ["#rain", "sun"], "w": ["wet", "dry"]}),
        ("##v=4\n#CHROM\tPOS\nx\t1\n", {"#CHROM": ["x"], "POS": [1]}),
        ("a,2023\nx,1.5\ny,-2.5\n", {"a": ["x", "y"], "2023": [1.5, -2.5]}),
        ("a,2024-01-01\nx,1\ny,2\n", {"a": ["x", "y"], "2024-01-01": [1, 2]}),
        (
            '"a" "b"\n"r 1" 1.5 "x, y"\n"r2" NA "z"\n',
            {"column_1": ["r 1", "r2"], "a": [1.5, None], "b": ["x, y", "z"]},
        ),
        ('"a"\n"1" 5\n"2" 6\n', {"column_1": [1, 2], "a": [5, 6]}),
        ("a b\nr1 1 2\nr2 3 4\n", {"column_1": ["r1", "r2"], "a": [1, 3], "b": [2, 4]}),
        ('"a","b"\n"1",1,2\n"2",3,4\n', {"column_1": [1, 2], "a": [1, 3], "b": [2, 4]}),
    ],
)
@pytest.mark.parametrize("name", ["table.csv", "table.txt"])
def test_layouts_that_are_clear(read, content, expected, name):
    assert read(content, name) == expected


@pytest.mark.parametrize("mark", "\t,")
def test_the_first_line_of_word_pairs_may_be_data(read, mark):
    pairs = f"hello{mark}bonjour\ncat{mark}chat\ndog{mark}chien\n"
    with pytest.raises(tw.FormatError, match="header_rows=0"):
        read(pairs, "pairs.txt")
    assert read(pairs, "pairs.txt", header_rows=0)["column_1"] == ["hello", "cat", "dog"]
    assert read(pairs, "pairs.txt", format="csv")["hello"] == ["cat", "dog"]
    tagged = "".join(f"w{'abcdefgh'[n]}{mark}{('noun', 'verb')[n % 2]}\n" for n in range(8))
    assert len(read(f"word{mark}tag\n{tagged}", "tags.txt")["tag"]) == 8
    with pytest.raises(tw.FormatError, match="header_rows=0"):
        read(f"word{mark}noun\n{tagged}", "tags.txt")


def test_a_declared_string_keeps_its_spaces(read):
    types = {"t": "string"}
    assert read('n,t\n1, the\n\n2,the \n3, "a" \n 4 , \n', types=types) == {
        "n": [1, 2, 3, 4],
        "t": [" the", "the ", "a", " "],
    }
    assert read("n, t\n1, 007\n", types=types)["t"] == ["007"]


@pytest.mark.parametrize("before", [0, 40_000])
def test_long_ids_stay_apart_beside_a_fraction(read, before):
    ids = ["0.5"] * before + ["720415993311864321", "720415993311864323", "7.2042E+17"]
    with pytest.warns(UserWarning, match="too long for a float"):
        assert read("id,n\n" + "".join(f"{cell},1\n" for cell in ids))["id"] == ids


@pytest.mark.parametrize(
    "lines",
    [
        ["First sentence here.", "", "  indented ", "NA", '"An open quote'],
        ["Well, yes.", "No, never.", "Oh, fine."],
        ["Go.\tVa !", "Run!\tCours !"],
        ["2024-01-01 10:00:00,123 INFO the job has begun"] * 3,
        ["word"],
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_corpus_is_its_lines(read, tiny_blocks, lines, end):
    assert read(end.join(lines), "corpus.txt") == {"text": lines}
    assert read(end.join([*lines, ""]), "corpus.txt") == {"text": lines}


def test_any_file_can_be_read_as_lines(read, tmp_path):
    assert read('a,b\n{"x": 1}\n', format="lines") == {"text": ["a,b", '{"x": 1}']}
    (tmp_path / "program.py").write_text("pass\n")
    assert len(tw.dataset(tmp_path, format="lines")) == 3
