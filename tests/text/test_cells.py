"""The type and the values of a column, from the spelling of its cells."""

import math
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tests.formats.support import block_edges


@pytest.fixture
def column(read):
    def column(cells, delimiter=",", **options):
        rows = "".join(f'{n}{delimiter}"{cell}"\n' for n, cell in enumerate(cells))
        table = read(f"n{delimiter}x\n{rows}", header_rows=1, **options)
        return table.types["x"], table["x"]

    return column


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["1", "-2", "+3", "0", " 4 ", "\u00a05"], "int64", [1, -2, 3, 0, 4, 5]),
        (["1", "", "NA", "n/a", "#DIV/0!", "NaN"], "int64", [1] + [None] * 5),
        (["9223372036854775807", "-9223372036854775808"], "int64", [2**63 - 1, -(2**63)]),
        (["18446744073709551615", ""], "uint64", [2**64 - 1, None]),
        (["1", "2.5", ".5", "1E3", "-inf", "null"], "float64", [1, 2.5, 0.5, 1e3, -math.inf, None]),
        (["1.234", "5.678"], "float64", [1.234, 5.678]),
        (["1,234.5", "12", "1,000"], "float64", [1234.5, 12, 1000]),
        (["1,234,567", "1,000"], "int64", [1234567, 1000]),
        (["12,34,567"], "int64", [1234567]),
        (["1.234,5", "1.000", "-0,125"], "float64", [1234.5, 1000, -0.125]),
        (["1\u00a0234,5", "2 000"], "float64", [1234.5, 2000]),
        (["1'234.5"], "float64", [1234.5]),
        (["(1.5)", "2.5-", "\u22123.5", "\uff11\uff12"], "float64", [-1.5, -2.5, -3.5, 12]),
        (["TRUE", "false", "True", "NA"], "bool", [True, False, True, None]),
        (["01234", "90210"], "string", ["01234", "90210"]),
        (["+4915112345678"], "string", ["+4915112345678"]),
        (["NA", "DE", "", "None"], "string", ["NA", "DE", None, "None"]),
        (["1.2.10", "1.10.11"], "string", ["1.2.10", "1.10.11"]),
        (["1_000", "0x10"], "string", ["1_000", "0x10"]),
        (["2024-02-29", "2024/3/1", ""], "datetime64[D]", ["2024-02-29", "2024-03-01", None]),
        (["31/01/2024", "1/2/2024"], "datetime64[D]", ["2024-01-31", "2024-02-01"]),
        (["1/31/2024", "1/2/2024"], "datetime64[D]", ["2024-01-31", "2024-01-02"]),
        (["01.02.2024"], "datetime64[D]", ["2024-02-01"]),
        (["3 Jan 2024", "Sept 4th, 2024"], "datetime64[D]", ["2024-01-03", "2024-09-04"]),
        (["3. März 2024", "4 de abril de 2024"], "datetime64[D]", ["2024-03-03", "2024-04-04"]),
        (["2024年1月3日"], "datetime64[D]", ["2024-01-03"]),
        (["1/31/2024 12:05 AM"], "datetime64[s]", ["2024-01-31T00:05:00"]),
        (["1/31/2024 1:05:09\u202fpm"], "datetime64[s]", ["2024-01-31T13:05:09"]),
        (["Wed, 31 Jan 2024 10:00:00 GMT"], "datetime64[s]", ["2024-01-31T10:00:00"]),
        (["2024-01-01T01:00:00.5+05:30"], "datetime64[ms]", ["2023-12-31T19:30:00.500"]),
        (["1969-12-31 23:59:59.999999999"], "datetime64[ns]", ["1969-12-31T23:59:59.999999999"]),
    ],
)
def test_spellings(column, cells, dtype, values):
    assert column(cells) == (dtype, values)


def test_nan_stays_nan_among_floats(column):
    dtype, (first, second) = column(["nan", "-0.0"])
    assert (dtype, math.isnan(first), math.copysign(1, second)) == ("float64", True, -1)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1", "2", "about 3"], "'about 3' on line 4 .* missing="),
        (["2024-02-28", "2024-02-30"], "'2024-02-30' on line 3 .* not a real date"),
        (["31/01/2024", "01/31/2024"], "another order"),
        (["2024-01-01T00:00Z", "2024-01-01T00:00"], "time zone"),
        (["1.5", "1,5"], "decimal mark"),
        (["123456789012345678901234"], "64 bits"),
        (["$5", "$6.5"], "unit"),
        (["555 123 456", "192 168 100"], "label"),
    ],
)
def test_a_column_that_nearly_fits_a_type_keeps_its_text_with_a_note(column, cells, cause):
    with pytest.warns(UserWarning, match=cause):
        assert column(cells) == ("string", cells)


@pytest.mark.parametrize(
    ("cell", "delimiter", "option", "readings"),
    [
        ("1,234", ",", "decimal", {".": 1234, ",": 1.234}),
        ("1.234", ";", "decimal", {".": 1.234, ",": 1234}),
        ("01/02/2024", ",", "dates", {"day-first": "2024-02-01", "month-first": "2024-01-02"}),
    ],
)
def test_an_ambiguous_cell_is_refused_until_settled(column, cell, delimiter, option, readings):
    with pytest.raises(tw.FormatError, match=f"'x'.*'{cell}' on line 2 .*{option}="):
        column([cell], delimiter)
    for choice, value in readings.items():
        assert column([cell], delimiter, **{option: choice})[1] == [value]
    assert column([cell], delimiter, types={"x": "string"})[1] == [cell]


def test_other_columns_settle_an_ambiguous_one(read):
    table = read("a;b;c;d\n1.234;0,5;01/02/2024;13/02/2024\n")
    assert (table["a"], table["c"]) == ([1234], ["2024-02-01"])
    assert read("a,b\n01/02/2024,1\n", fields=["b"]) == {"b": [1]}


def test_a_list_of_labels_is_not_taken_for_a_decimal(read):
    with pytest.warns(UserWarning, match="may be a list"):
        assert read('tags,x\n"1,2",0.5\n3,1.5\n')["tags"] == ["1,2", "3"]


def test_two_digit_years(column):
    cells = ["1/31/24", "15-Jan-69"]
    with pytest.raises(tw.FormatError, match="first_year=1969"):
        column(cells)
    assert column(cells, dates="month-first")[1] == ["2024-01-31", "1969-01-15"]
    assert column(cells, first_year=1920)[1] == ["1924-01-31", "1969-01-15"]
    with pytest.raises(tw.FormatError, match="dates='year-first'"):
        column(["24/01/31"])
    with pytest.raises(tw.FormatError, match="not a day-first date"):
        column(["1/31/2024"], dates="day-first")


def test_serial_dates_are_pointed_out(read):
    with pytest.warns(UserWarning, match=r"datetime64\[D\]"):
        assert read("date\n45322\n")["date"] == [45322]


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["007", "12.0", "NaN"], "uint8", [7, 12, None]),
        (["$1,200.50", "-$3", "($4)"], "float32", [1200.5, -3, -4]),
        (["15 %", "2.5%"], "float64", [15, 2.5]),
        (["yes", "N", "1", ""], "bool", [True, False, True, None]),
        (["45322", "20240201"], "datetime64[D]", ["2024-01-31", "2024-02-01"]),
        (["45322.4375"], "datetime64[s]", ["2024-01-31T10:30:00"]),
        (["1.10", "NA"], "string", ["1.10", "NA"]),
    ],
)
def test_a_given_type_is_used(column, cells, dtype, values):
    assert column(cells, types={"x": dtype}) == (dtype, values)


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (["300"], "uint8"),
        (["1.5"], "int64"),
        (["-1"], "uint64"),
        (["1e40"], "float32"),
        (["x"], "float64"),
        (["5 kg", "5 g"], "float64"),
        (["maybe"], "bool"),
        (["2024-01-01 10:00"], "datetime64[D]"),
        (["9999-12-31"], "datetime64[ns]"),
    ],
)
def test_a_given_type_never_changes_a_value(column, cells, dtype):
    with pytest.raises(tw.FormatError, match="'x'"):
        column(cells, types={"x": dtype})


def test_further_missing_values(column):
    assert column(["1", "-999", "unknown"], missing=[-999, "unknown"])[1] == [1, None, None]


def test_the_last_of_many_rows_decides_the_type(read):
    rows = "".join(f"{n},{n},{n},1/2/2024\n" for n in range(1, 100_000))
    table = read(f"a,b,c,d\n{rows}0.5,007,,13/2/2024\n")
    assert list(table.types.values()) == ["float64", "string", "int64", "datetime64[D]"]
    assert [table[name][0] for name in "abcd"] == [1.0, "1", 1, "2024-02-01"]
    assert [table[name][-1] for name in "abcd"] == [0.5, "007", None, "2024-02-13"]
    assert len(block_edges(table.dataset)) > 2


@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_floats_come_back_exactly(column, values):
    assert column(list(map(repr, values))) == ("float64", values)


@given(st.lists(st.datetimes(datetime(1000, 1, 1)), min_size=1))
def test_times_agree_with_python(column, times):
    _, values = column([time.isoformat() for time in times])
    assert np.array(values, "M8[us]").tolist() == times


def test_semicolons_do_not_settle_a_comma_before_three_digits(read):
    with pytest.raises(tw.FormatError, match=r"'3,125' on line 2.*decimal='\.'"):
        read("a;b\n3,125;x\n1,500;y\n")
    assert read("a;b\n3,125;x\n1,500;y\n", decimal=",")["a"] == [3.125, 1.5]
    assert read("a;b\n3,125;x\n", decimal=".")["a"] == [3125]
    assert read("a;b\n3,125;0.5\n")["a"] == [3125]
