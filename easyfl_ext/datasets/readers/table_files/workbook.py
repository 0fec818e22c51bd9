"""Reads the sheet of an .xlsx workbook that holds the table."""

import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from easyfl_ext.datasets.readers.table_files.limits import check_limit, check_shape
from easyfl_ext.datasets.readers.table_files.rows import SAMPLE_LINES, as_block, build_table, find_layout, sample_rows
from easyfl_ext.datasets.readers.table_files.table import ReadOptions, Table
from easyfl_ext.errors import DataError, import_extra
from easyfl_ext.version import predates

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

logger = logging.getLogger(__name__)
#: As in Excel. A few bytes can name a row far below, and openpyxl then makes up all those between.
MOST_SHEET_ROWS = 2**20


def read_workbook(stream: BinaryIO, options: ReadOptions) -> Table:
    openpyxl, path = import_extra("openpyxl", "tables"), options.path
    try:
        check_limit(path, "bytes", sum(part.file_size for part in zipfile.ZipFile(stream).infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About styles and extensions, which hold no values.
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
            sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
            tops = {sheet: sample_rows(itertools.islice(_rows(sheet, options), SAMPLE_LINES)) for sheet in sheets}
            fits = {sheet: max(row.matches(options.keys) for row in top) for sheet, top in tops.items() if top}
            best = [sheet for sheet in fits if fits[sheet] == max(fits.values())]
            rows = list(_rows(best[0], options)) if best else []
    except DataError:
        raise
    except Exception as error:  # openpyxl's failures share no narrower class.
        raise DataError(f"{path} is damaged, or no .xlsx workbook ({error}). Save the sheet as CSV.") from None
    if not best:
        raise DataError(f"{path} is empty.")
    if len(best) > 1 and (fits[best[0]] or options.columns) and not predates(3):
        raise DataError(
            f"{path}: the sheets {best[0].title!r} and {best[1].title!r} fit alike, and only one would be read. "
            "Hide the others, join them into one, or save each as a file of its own."
        )
    if len(fits) > 1:
        logger.info("%s: only the sheet %r is read, which has the most of the run's columns.", path, best[0].title)
    layout = find_layout(options, tops[best[0]], separator="")
    width = max(len(layout.names), *(len(cells) for _, cells in rows))
    check_shape(path, len(rows), width)
    padded = ((line, cells + [""] * (width - len(cells))) for line, cells in rows[layout.first_line - 1 :])
    return build_table(options, layout, [as_block(padded)])


def _rows(sheet: "Worksheet", options: ReadOptions) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if line > MOST_SHEET_ROWS:
            raise DataError(f"{options.path} is past the limit of {MOST_SHEET_ROWS:,} rows in a sheet. Save it as CSV.")
        check_shape(options.path, line, len(values))
        yield line, [_as_text(value, options.decimal or ".") for value in values]


def _as_text(value: object, decimal: str) -> str:
    if isinstance(value, float):
        # With a fourth decimal, 1.234 cannot pass for a thousand, whatever the cells that hold text look like.
        return re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", repr(value).removesuffix(".0")).replace(".", decimal)
    if isinstance(value, bool | None):
        return {True: "TRUE", False: "FALSE", None: ""}[value]
    return value if isinstance(value, str) else str(value).removesuffix(" 00:00:00")
