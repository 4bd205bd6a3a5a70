"""CSV files as people save them: read right, or refused with the flag that settles it."""

import csv
import datetime
import gzip
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.files.csv_dialect import CsvOptions
from headrace.files.csv_rows import whole_rows
from headrace.files.inputs import open_inputs


def gzipped(data):
    """With no time in it, since each worker must collect the same cases."""
    return gzip.compress(data, mtime=0)


PLAIN = "city,count,price\nZürich,1,2.5\nOslo,20,0.25\n"
EXPECTED = {"city": ["Zürich", "Oslo"], "count": [1, 20], "price": [2.5, 0.25]}


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        paths = [tmp_path / f"{number}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_inputs(paths, CsvOptions(**options)) as inputs:
            inputs.survey(lambda rows: None)
            table = pa.concat_tables(inputs.tables())
        assert (table.num_rows, table.schema) == (inputs.rows, inputs.schema)
        read.notes = inputs.notes
        return table

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        gzipped(PLAIN.encode()),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace(".", ","),
        "sep=|\n" + PLAIN.replace(",", "|"),
        PLAIN.replace("\n", ",\n"),
        PLAIN.replace("\n", "\n  \n"),
        PLAIN.replace(",", ", "),
        PLAIN.replace("20", "\uff12\uff10"),
        PLAIN + "Total,21,2.75\n",
        PLAIN.replace("price\n", "price\n,pcs,$\n"),
        "Sales report\n\n" + PLAIN,
        "Sales report\n" + PLAIN.replace(",", ";"),
        "Sales report,,\n,,\n" + PLAIN + ",,\n\n",
        '"city", count ,"price"\n"Zürich", 1 ,"2.5"\n"Oslo","20",.25\n',
    ],
)
def test_one_table_saved_many_ways_reads_the_same(read, content):
    assert read(content).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "12"], ["007", "12"]),
        (["+4712345678"], ["+4712345678"]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["1", "NA", ""], [1, None, None]),
        (["NA", "NO", "", '""'], ["NA", "NO", None, ""]),
        (["1", "1e3", "-inf"], [1.0, 1000.0, -float("inf")]),
        (['"1,234.5"', "7"], [1234.5, 7.0]),
        (['"1,234,567"', "7"], [1_234_567, 7]),
        (["1.234"], [1.234]),
        (["1.50", "1.5", "2", "2.00"], [1.5, 1.5, 2.0, 2.0]),
        (["1e16", "2e5"], [1e16, 2e5]),
        (["7E2", "1.5E3"], [700.0, 1500.0]),
        (["7E2", "1E-3"], [700.0, 0.001]),
        (["TRUE", "false"], [True, False]),
        (["2013-01-02"], [datetime.date(2013, 1, 2)]),
        (["2013-01-02 03:04:05.5"], [datetime.datetime(2013, 1, 2, 3, 4, 5, 500_000)]),
        (["01/02/2013"], ["01/02/2013"]),
        (["31/01/2024", "1/2/2024"], [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1)]),
        (["1/31/2024", "1/2/2024"], [datetime.date(2024, 1, 31), datetime.date(2024, 1, 2)]),
        *(
            ([text, ""], [datetime.date(2024, 1, 31), None])
            for text in ("31.01.2024", "2024/01/31", "31 Jan 2024", '"January 31, 2024"')
        ),
        (["02/02/2024"], [datetime.date(2024, 2, 2)]),
        (["1/31/2024 12:05 AM"], [datetime.datetime(2024, 1, 31, 0, 5)]),
        (["31-JAN-2024 1:05:06.25 pm"], [datetime.datetime(2024, 1, 31, 13, 5, 6, 250_000)]),
        (["31.01.2024 01:00 +01:00"], [datetime.datetime(2024, 1, 31, tzinfo=datetime.UTC)]),
        (["31/01/2024", "01/31/2024"], ["31/01/2024", "01/31/2024"]),
        (["31/02/2024"], ["31/02/2024"]),
        (["1234-5-6"], ["1234-5-6"]),
        (["31/01/24"], ["31/01/24"]),
        (["31 Foo 2024"], ["31 Foo 2024"]),
        (["(0.25)", "1.5-", "2"], [-0.25, -1.5, 2.0]),
        (["(1)", "2"], ["(1)", "2"]),
        (["1e999", "1"], ["1e999", "1"]),
        (["1e-999", "0"], ["1e-999", "0"]),
        (['"12,345,678,901,234,567,891"'], ["12,345,678,901,234,567,891"]),
        (["padded\0"], ["padded\0"]),
        (['5" disk', '"a ""b"""'], ['5" disk', 'a "b"']),
        (['"two\nlines"'], ["two\nlines"]),
    ],
)
def test_a_column_gets_the_type_that_loses_nothing(read, cells, expected):
    values = read("id,x\n" + "".join(f"1,{cell}\n" for cell in cells))["x"].to_pylist()
    assert [(type(value), value) for value in values] == [(type(e), e) for e in expected]


def test_a_type_can_change_a_million_rows_in_or_in_another_file(read):
    table = read("a,b,c\n" + "1,1,1\n" * 1_000_000 + "1.5,n°1,1\n", "a,b,c\n1,1,0.5\n")
    assert table.schema.types == [pa.float64(), pa.string(), pa.float64()]


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (["1", "2", "Total"], "'Total' is no number"),
        (["$1.50"], "'$1.50' is no number"),
        (["12", "7E2"], "'7E2' may be a code"),
        (["1234", "12e4"], "'12e4' may be a code"),
        (["01/02/2013"], "--date-format"),
        (["01.02.2013"], "--date-format"),
    ],
)
def test_the_user_is_told_why_a_column_stays_text(read, cells, note):
    assert read("\n".join(["x", *cells]))["x"].to_pylist() == cells
    [said] = read.notes
    assert note in said


def test_a_type_makes_numbers_of_codes(read):
    assert read("x\n7E2\n12\n", types={"x": "float64"})["x"].to_pylist() == [700.0, 12.0]


@pytest.mark.parametrize("cells", [["good; fun", "dull; long"], ["a|b", "c|d|e", "f|g", "h|i"]])
def test_one_column_may_have_a_delimiter_in_every_row(read, cells):
    assert read("\n".join(["x", *cells])).to_pydict() == {"x": cells}


def test_a_date_format_applies_to_the_columns_that_fit_it(read):
    table = read("a,b,c\n01/02/2013,31/02/2013,\N{MINUS SIGN}5\n,,1\n", date_format="%d/%m/%Y")
    assert table.to_pylist()[0] == {"a": datetime.date(2013, 2, 1), "b": "31/02/2013", "c": -5}


def test_a_date_format_that_fits_nothing_is_refused(read):
    with pytest.raises(headrace.InvalidArgument, match=r"fits no CSV column .'a' has '2/30/2013'"):
        read("a,b\n1/2/2013,x\n2/30/2013,y\n", date_format="%m/%d/%Y")
    with pytest.raises(headrace.InvalidArgument, match="has a field twice"):
        read("a\n1\n", date_format="%d%d")


def test_a_date_format_keeps_fractions_and_serves_a_given_type(read):
    table = read("a\n01/02/2013 0.5\n", date_format="%d/%m/%Y %S.%f")
    assert table["a"].to_pylist() == [datetime.datetime(2013, 2, 1, 0, 0, 0, 500_000)]
    types = {"a": "timestamp[ms]"}
    table = read("a\n01/02/2013\n", date_format="%d/%m/%Y", types=types)
    assert table["a"].to_pylist() == [datetime.datetime(2013, 2, 1)]
    with pytest.raises(headrace.DataError, match="the day or the month first"):
        read("a\n01/02/2013\n", types=types)


def test_only_a_last_row_of_true_sums_is_left_out(read):
    assert read(PLAIN + "Total,21,2.75\n").num_rows == 2
    assert "--keep-totals" in read.notes[0]
    assert read(PLAIN + "Total,21,2.75\n", keep_totals=True).num_rows == 3
    assert read(PLAIN + "Total,21,9.5\n").num_rows == 3


def test_labels_over_groups_of_columns_are_skipped_but_sparse_rows_are_not(read):
    assert read("Who,,Sales,\na,b,c,d\nx,y,1,2\n").column_names == ["a", "b", "c", "d"]
    assert read(",,c,d\nx,y,NA,NA\nx,z,1,2\n").num_rows == 2
    assert read("a,b,c\n,TBD,TBD\nx,1,2\ny,3,4\n").num_rows == 3


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_and_quoted_lines_may_straddle_chunks(read, end):
    texts = ["a" * 3_000_000, f'"{end}' * 2_000_000, None, "b"]
    cells = ['"' + text.replace('"', '""') + '"' if text else "" for text in texts]
    rows = [f"{n},{cell}" for n, cell in enumerate(["first"] * 9 + cells)]
    assert read(end.join(["n,x", *rows]))["x"].to_pylist()[9:] == texts


@given(st.text('a,"\r\n', max_size=30), st.integers(1, 8))
def test_chunks_end_only_where_rows_do(text, chunk_bytes):
    def parse(text):
        return list(csv.reader(io.StringIO(text, newline="")))

    try:
        chunks = list(whole_rows("x", io.BytesIO(text.encode()), ",", chunk_bytes=chunk_bytes))
    except headrace.DataError:
        assert parse(text + "\nend")[-1] != ["end"]  # A quote is open.
    else:
        assert parse(text + "\nend")[-1] == ["end"]
        assert [row for chunk in chunks for row in parse(chunk.decode())] == parse(text)


def test_a_header_alone_is_an_empty_table(read):
    assert read("a,b\n").to_pydict() == {"a": [], "b": []}


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        (PLAIN.encode("cp1252"), "--encoding cp1252", {"encoding": "cp1252"}, EXPECTED),
        ("a;b\n1,234;x\n", "--decimal", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ("a;b\n1.234;x\n", "--decimal", {"decimal": ","}, {"a": [1234], "b": ["x"]}),
        ("1,2\n3,4\n", "--no-header", {"header": False}, {"column_0": [1, 3], "column_1": [2, 4]}),
        ("x\na;b\nc;d\n", "--delimiter , if", {"delimiter": ","}, {"x": ["a;b", "c;d"]}),
        ("x\na;b\nc;d\n", "--skip-rows 1 if", {"skip_rows": 1}, {"a": ["c"], "b": ["d"]}),
        ("By,me\n" + PLAIN, "--skip-rows", {"skip_rows": 1}, EXPECTED),
        ("x\n1,5\n2,5\n", "--no-header|--delimiter", {"delimiter": ";"}, {"x": [1.5, 2.5]}),
    ],
)
def test_what_is_unclear_is_refused_until_a_flag_settles_it(
    read, content, message, options, expected
):
    with pytest.raises(headrace.DataError, match=message):
        read(content)
    assert read(content, **options).to_pydict() == expected


def test_the_user_can_give_types_and_nulls(read):
    table = read("a,b,c\n1,NA,-\n007,x,2\n", types={"a": "int8"}, nulls=["-"])
    assert table.to_pydict() == {"a": [1, 7], "b": ["NA", "x"], "c": [None, 2]}
    assert read("a\n-$1.5\n2 €\n", types={"a": "float64"})["a"].to_pylist() == [-1.5, 2]
    with pytest.raises(headrace.DataError, match="has '300', which is not int8"):
        read("a\n1\n300\n2\n", types={"a": "int8"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("a,a\n1,2\n", "names 'a' twice"),
        (b"\x89PNG\0\0\1\2", "has NUL bytes"),
        ("<!DOCTYPE html>\n", "is XML or HTML"),
        (b"PAR1 cut short", "cannot read"),
        (gzipped(PLAIN.encode() * 100)[:-30], "cannot read"),
        ('a,b\n1,"never closed\n2,x\n3,y\n', "quote that is never closed"),
    ],
)
def test_what_cannot_be_read_is_refused(read, content, message):
    with pytest.raises(headrace.DataError, match=message):
        read(content)
