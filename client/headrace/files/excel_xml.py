"""What fastexcel does not tell of a sheet: its merged cells, and formulas that have no result."""

import io
import posixpath
import re
import zipfile
from functools import reduce
from typing import NamedTuple
from xml.etree import ElementTree

from headrace.errors import DataError

_FORMULA_OR_MERGE = re.compile(rb"[<:](?:f|mergeCell)[\s/>]")
_RANGE = re.compile(r"([A-Z]{1,3})([1-9][0-9]{0,6}):[A-Z]+([1-9][0-9]{0,6})")


class Merge(NamedTuple):
    """The first column of a range of merged cells, and its rows. A1 is column 0 of row 0."""

    column: int
    start_row: int
    end_row: int


def inspect_sheet(name: str, archive: zipfile.ZipFile, sheet: str) -> list[Merge]:
    """Return a sheet's merged ranges. Raises `DataError` if a formula was never calculated."""
    try:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        xml = archive.read(_part(archive, book, sheet))
        if not _FORMULA_OR_MERGE.search(xml):  # Most sheets are spared the slow parse.
            return []
        is_stale = any(c.get("fullCalcOnLoad") in ("1", "true") for c in book.findall("{*}calcPr"))
        merges = []
        for _, element in ElementTree.iterparse(io.BytesIO(xml)):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and _is_uncalculated(element, is_stale=is_stale):
                raise DataError(
                    f"the formula in cell {element.get('r', '?')} of {name} was never calculated; "
                    "recalculate and save the file in a spreadsheet program, or write values"
                )
            if tag == "mergeCell" and (found := _RANGE.fullmatch(element.get("ref", ""))):
                column = reduce(lambda n, letter: 26 * n + ord(letter) - ord("@"), found[1], 0)
                merges.append(Merge(column - 1, int(found[2]) - 1, int(found[3])))
            elif tag == "row":
                element.clear()
        return merges
    except (ElementTree.ParseError, KeyError) as error:
        raise DataError(f"cannot read {name}: {error}; save it again as .xlsx") from error


def _part(archive: zipfile.ZipFile, book: ElementTree.Element, sheet: str) -> str:
    """Return the member of the archive that holds a sheet."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    entry = {each.get("name"): each for each in book.iterfind("{*}sheets/{*}sheet")}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in entry.items()}["id"]
    return posixpath.normpath(posixpath.join("/xl", targets[link])).lstrip("/")


def _is_uncalculated(cell: ElementTree.Element, *, is_stale: bool) -> bool:
    """openpyxl leaves the result out. XlsxWriter puts 0, and marks the workbook as stale."""
    if cell.find("{*}f") is None or cell.get("t") == "inlineStr":
        return False
    result = cell.findtext("{*}v")
    if not result:
        return result is None or cell.get("t") != "str"
    return is_stale and result == "0" and cell.get("t", "n") == "n"
