"""Sheets of .xlsx workbooks."""

import sys
from datetime import date, datetime, time

import pytest
import xlsxwriter

import headrace
from tests.support.files import read

FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm", time: "hh:mm:ss"}


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for row, cells in enumerate(rows):
                for column, cell in enumerate(cells):
                    style = book.add_format({"num_format": FORMATS.get(type(cell), "General")})
                    sheet.write(row, column, cell, style)
    return path


def test_a_sheet_loads_with_its_cells_values(tmp_path):
    columns = {
        "id": [1, 2**40, None],
        "real": [1e-12, 1234567.123456789, 1.234],
        "zip": ["007", "12", 'two\n"lines"'],
        "flag": [True, False, None],
        "day": [date(2024, 1, 31), date(1910, 2, 1), None],
        "at": [datetime(2024, 1, 31), datetime(2024, 1, 31, 1, 2, 3, 456_000), None],
    }
    rows = [["Report"], [], list(columns), *zip(*columns.values(), strict=True)]
    table = read(workbook(tmp_path / "in.xlsx", data=rows, empty=[]))
    assert table.to_pydict() == columns
    assert table["id"].type == "int64"


def test_mixed_cells_times_of_day_and_durations_are_exact_text(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["mixed", "time", "duration", "ratio"])
        sheet.write_column(1, 0, [1e-12, "word"])
        sheet.write_column(1, 1, [0.5, 0.25], book.add_format({"num_format": "hh:mm"}))
        sheet.write_column(1, 2, [1.5, 0.25], book.add_format({"num_format": "[h]:mm:ss"}))
        sheet.write_formula(1, 3, "=1/0", None, "#DIV/0!")
        sheet.write(2, 3, 0.5)
    assert read(tmp_path / "in.xlsx").to_pydict() == {
        "mixed": ["1e-12", "word"],
        "time": ["12:00:00", "06:00:00"],
        "duration": ["36:00:00", "06:00:00"],
        "ratio": [None, 0.5],
    }


def test_one_of_several_sheets_must_be_chosen(tmp_path):
    path = workbook(tmp_path / "in.xlsx", train=[["x"], [1]], test=[["x"], [2]])
    with pytest.raises(headrace.DataError, match="'train', 'test'; choose one with --sheet"):
        read(path)
    with pytest.raises(headrace.DataError, match="did you mean 'test'"):
        read(path, sheet="tests")
    assert read(path, sheet="test").to_pydict() == {"x": [2]}


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastexcel", None)
    with pytest.raises(headrace.MissingExtra, match="`excel` extra"):
        read(workbook(tmp_path / "in.xlsx", data=[["x"]]))
