"""Sheets of .xlsx workbooks."""

import sys
from datetime import date, datetime, time

import pandas as pd
import polars as pl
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


@pytest.mark.parametrize("options", [{"column_totals": True}, {"formulas": {"c": "=[@a]+[@b]"}}])
def test_formulas_with_placeholder_zeros_are_refused(tmp_path, options):
    pl.DataFrame({"a": [1, 2], "b": [3, 4]}).write_excel(tmp_path / "in.xlsx", **options)
    with pytest.raises(headrace.DataError, match=r"cell (A4|C2) .* never calculated; recalc"):
        read(tmp_path / "in.xlsx")


def test_only_the_chosen_sheets_formulas_need_results_and_a_calculated_zero_is_one(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        book.calc_on_load = False  # As a spreadsheet program saves it.
        for name, result in (("blank", ""), ("zero", 0)):
            sheet = book.add_worksheet(name)
            sheet.write(0, 0, "x")
            sheet.write_formula(1, 0, "=1-1", None, result)
    assert read(tmp_path / "in.xlsx", sheet="zero").to_pydict() == {"x": [0]}
    with pytest.raises(headrace.DataError, match="never calculated"):
        read(tmp_path / "in.xlsx", sheet="blank")


def test_cells_that_are_stored_as_text_become_numbers_only_with_a_type(tmp_path):
    rows = [["v", "id", "2024", "day"], ["3.10", "12", 1, "2024-01-31"], [3.9, "7", "NA", None]]
    path = workbook(tmp_path / "in.xlsx", data=rows)
    assert read(path).to_pydict() == {
        "v": ["3.10", "3.9"],
        "id": ["12", "7"],
        "2024": [1, None],
        "day": [date(2024, 1, 31), None],
    }
    assert read(path, types={"v": "float64"})["v"].to_pylist() == [3.1, 3.9]


@pytest.mark.parametrize("corner", [0, 26])
def test_the_merged_cells_of_a_multiindex_are_in_each_of_their_rows(tmp_path, corner):
    columns = {"a": list("xxxy"), "b": [1, 1, 2, 2], "c": list("pqpq"), "v": [1, None, 3, 4]}
    frame = pd.DataFrame(columns).set_index(["a", "b", "c"])
    frame.to_excel(tmp_path / "in.xlsx", startrow=corner, startcol=corner)
    assert read(tmp_path / "in.xlsx").to_pydict() == columns


def test_a_multiindex_of_columns_gives_its_lower_names(tmp_path):
    names = pd.MultiIndex.from_arrays([list("AABB"), list("pqrs")])
    pd.DataFrame([[1, 2, 3, 4], [5, 6, 7, 8]], columns=names).to_excel(tmp_path / "in.xlsx")
    assert read(tmp_path / "in.xlsx").column_names == ["column_0", *"pqrs"]


def test_merged_cells_add_no_row(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for cells, value in {"A1:A2": "x", "B1:B2": "y", "A3:A4": 1, "B3:B4": 2}.items():
            sheet.merge_range(cells, value)
    assert read(tmp_path / "in.xlsx").to_pydict() == {"x": [1], "y": [2]}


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
