import bz2
import csv
import datetime
import gzip
import io
import lzma
import sys
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easyfl_ext.datasets.readers.table_files import delimited, limits, read_table, table_files
from easyfl_ext.errors import ConfigError, DataError
from tests.datasets.data_support import SEEDED

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")

PARKINSONS = Path(__file__).parents[4] / "shared/data/parkinsons/parkinsons_updrs.data"
ROWS = [
    ["id", "home town", "weight", "income"],
    ["007", "Zürich", "71.5", "12500.5"],
    ["7", "Köln, Süd", "", "1250"],
    ["NA", "Zürich", "-0.125", "1234567.25"],
]


def spelled(rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


def archive(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in files.items():
            packed.writestr(name, content)
    return out.getvalue()


def workbook(*sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for sheet, rows in zip([book.active, *(book.create_sheet() for _ in sheets[1:])], sheets, strict=True):
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def tar():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as packed:
        packed.addfile(tarfile.TarInfo("a.csv"))
    return out.getvalue()


TYPED = [ROWS[0], *([*row[:2], float(row[2]) if row[2] else None, float(row[3])] for row in ROWS[1:])]
CLEAN = spelled()
SEMICOLONS = spelled(delimiter=";")
HEADER, BODY = CLEAN.split("\n", 1)
SPELLINGS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": spelled(delimiter="\t"),
    "bars": spelled(delimiter="|"),
    "double colons": SEMICOLONS.replace(";", "::"),
    "sep line": "sep=^\n" + spelled(delimiter="^"),
    "all quoted": spelled(quoting=csv.QUOTE_ALL),
    "padded": SEMICOLONS.replace(";", " ;\u00a0"),
    "padded quotes": spelled(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands commas": SEMICOLONS.replace("1234567", "1,234,567").replace("1250\n", "1,250\n"),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234567", "1.234.567").replace("1250\n", "1.250\n"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234567", "1\u00a0234\u00a0567"),
    "minus sign and exponent": CLEAN.replace("-0.125", "\u22121.25E-001").replace("71.5", "+7.15e+1"),
    "word for missing": CLEAN.replace(",,", ",N/A,"),
    "title": "Weights, by town\n\n" + CLEAN,
    "padded title": "Weights,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "group names": "Who,,Measures,\n" + CLEAN,
    "dashes for units": f"{HEADER}\n,,-,-\n{BODY}",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "rows of spaces": CLEAN.replace("\n", "\n  \n"),
    "empty columns": spelled([["", row[0], "", *row[1:], ""] for row in ROWS]),
    "trailing separator in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in header": f"{HEADER},\n{BODY}",
    "pandas index": spelled([[str(at - 1) if at else "", *row] for at, row in enumerate(ROWS)]),
    "header case and spaces": " ID ,Home  Town,WEIGHT , Income\n" + BODY,
    "joined files": spelled(ROWS[:2]) + "\ufeff" + HEADER.upper() + "\n" + spelled(ROWS[2:]),
    "joined quoted files": "".join("\ufeff" + spelled([ROWS[0], row], quoting=csv.QUOTE_ALL) for row in ROWS[1:]),
    "decomposed accents": CLEAN.replace("Zürich", unicodedata.normalize("NFD", "Zürich"), 1),
    "gzip": gzip.compress(CLEAN.encode("cp1252")),
    "gzip in two parts": gzip.compress(f"{HEADER}\n".encode()) + gzip.compress(BODY.encode()),
    "bz2": bz2.compress(CLEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": archive({"d/": "", "d/t.csv": CLEAN, "__MACOSX/d/._t.csv": "x", "README.txt": "x", "t.names": "x"}),
    "workbook": workbook(TYPED),
    "workbook of texts": workbook(ROWS),
    "workbook with a title": workbook([["Weights"], [], *([None, *row] for row in TYPED), [], [None, " "]]),
    "zipped workbook": archive({"t.xlsx": workbook(TYPED)}),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
    },
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, *args, **kwargs):
        path = tmp_path / "table.txt"
        if isinstance(content, pa.Table):
            parquet.write_table(content, path, row_group_size=2)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, *args, **kwargs)

    return write_and_read


def cells(table, column):
    codes, values = table.text(column)
    return [values[code] if code >= 0 else None for code in codes]


def assert_is_the_clean_table(table):
    assert [name.lower() for name in table.columns] == ROWS[0]
    assert len(table) == 3
    assert cells(table, "id") == ["007", "7", "NA"]
    towns = table.text("HomeTown")
    assert (towns.codes.tolist(), towns.values) == ([0, 1, 0], ["Zürich", "Köln, Süd"])
    np.testing.assert_array_equal(table.numbers("weight"), [71.5, np.nan, -0.125])
    np.testing.assert_array_equal(table.numbers("income"), [12500.5, 1250, 1234567.25])
    assert table.is_numeric("weight") and not table.is_numeric("home town")


@pytest.mark.parametrize("expected", [(), ("id", "income")], ids=["unaided", "expected"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_like_the_clean_file(read, spelling, expected):
    assert_is_the_clean_table(read(SPELLINGS[spelling], expected))


def test_parquet_reads_like_the_clean_file(read):
    columns = {
        "id": ["007", " 7", "NA"],
        "Home Town ": pa.array(["Zürich", "Köln, Süd", "Zürich"]).dictionary_encode(),
        "weight": [71.5, None, -0.125],
        "income": ["12500.5", "1250", "1234567.25"],
        "__index_level_0__": [4, 5, 6],
    }
    assert_is_the_clean_table(read(pa.table(columns)))


def test_parquet_ids_infinities_and_lists(read):
    table = read(pa.table({"id": [7.0, float("nan"), 12345678901234.0], "x": [1, np.inf, 2], "tags": [[1], [], [2]]}))
    assert cells(table, "id") == ["7", None, "12345678901234"]
    with pytest.raises(DataError, match="row 2, column 'x': 'inf'"):
        table.numbers("x")
    with pytest.raises(DataError, match="'tags' holds list"):
        table.text("tags")


def test_other_windows_code_page_is_guessed_with_a_warning(read, caplog):
    towns = ["Нижний Новгород", "Великие Луки", "Набережные Челны", "Южно-Сахалинск", "Старый Оскол"]
    table = read(spelled([["town", "n"], *([town, "1"] for town in towns)]).encode("cp1251"))
    assert cells(table, "town") == towns
    assert "cp1251" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1252", ["Genève", "Madrid"]),
        ("cp1252", ["Coruña", "Málaga", "Zürich", "Besançon", "São Paulo"]),
        ("cp1250", ["Plzeň", "Třebíč", "České Budějovice", "Brno"]),
        *((encoding, ["東京都", "丬上", "Genève"]) for encoding in ("utf-8", "utf-16", "utf-16-le")),
    ],
)
def test_numbers_do_not_mislead_the_guess(read, encoding, towns):
    text = "site,x,y\n" + "".join(f"{towns[n % len(towns)]},{n * 0.37:.2f},{n % 7 * 0.3:.1f}\n" for n in range(60))
    assert read(text.encode(encoding)).text("site").values == towns


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Soon" is what they say', "plain", '"Hello"'],
        ['"never closed', "a, b, c", "plain"],
        ['"opened here', "a whole row", 'and 12"'],
        [*["plain"] * 300, 'a 12" nail', '"so" late'],
    ],
    ids=range(4),
)
def test_stray_quotes_in_tab_separated_text_are_text(read, texts, last):
    rows = [("n", "text"), *((str(at), text) for at, text in enumerate(texts))]
    table = read("".join("\t".join(row if last else row[::-1]) + "\n" for row in rows), ["text"])
    assert cells(table, "text") == texts and table.numbers("n").tolist() == list(range(len(texts)))


@pytest.mark.parametrize("encoding", ["", "utf-8"])
@pytest.mark.parametrize("start", [b"a,b\n", b'{"a": "', b"a,b\n" * 30])
def test_an_endless_line_is_refused_before_its_end(read, start, encoding):
    # Whoever read on to the end would find the file cut off, and say that.
    content = gzip.compress(start) + gzip.compress(b"0" * 2**20) * 40
    with pytest.raises(DataError, match="limit of 4,194,304 characters in one line"):
        read(content[:-9], encoding=encoding)


def test_a_row_far_down_in_a_sheet_is_refused(read, monkeypatch):
    monkeypatch.setattr("easyfl_ext.datasets.readers.table_files.workbook.MOST_SHEET_ROWS", 3)
    with pytest.raises(DataError, match="limit of 3 rows in a sheet"):
        read(workbook(TYPED))


def test_an_accent_far_down_still_decides_the_encoding(read):
    assert read(("a,b\n" + "x,1\n" * 300_000 + "Köln,2\n").encode("cp1252")).text("a").values == ["x", "Köln"]


@pytest.mark.parametrize("encoding", ["cp1250", "cp852", "iso-8859-2", "utf-16-le"])
def test_a_stated_encoding_is_no_guess(read, caplog, encoding):
    assert cells(read("věk,n\nPlzeň,1\nTřebíč,2\n".encode(encoding), encoding=encoding), "věk") == ["Plzeň", "Třebíč"]
    assert not caplog.text


@pytest.mark.parametrize("content", ["a,b\n1,2\n", "a,b\n1,2\n\x1a", CLEAN, CLEAN.encode("utf-16")])
def test_unicode_gets_no_warning(read, caplog, content):
    read(content)
    assert not caplog.text


def test_a_guess_is_shown_with_the_key_that_overrules_it(read, caplog):
    table = read(CLEAN.encode() + "8,Köln,1,2\n".encode("cp1252"))
    assert "'ZÃ¼rich'" in caplog.text and "data.encoding" in caplog.text
    with pytest.raises(DataError, match=r"no column 'věk'.*data\.encoding"):
        table.find("věk")
    with pytest.raises(DataError, match=r"line 2: .*not utf-8.*data\.encoding"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")
    with pytest.raises(ConfigError, match=r"data\.encoding cannot be 'ansi-ish'"):
        read(CLEAN, encoding="ansi-ish")


def test_what_the_csv_module_writes_is_read_back(read, monkeypatch):
    cell = st.text('ab ,;"\né', max_size=4).map(lambda text: f"x{text}x")

    @SEEDED
    @given(st.lists(st.tuples(cell, cell), min_size=1), st.sampled_from(",;\t"), st.booleans(), st.integers(1, 60))
    def check(rows, mark, quotes_all, block):
        monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", block)
        quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
        table = read(spelled([("p", "q"), *rows], delimiter=mark, quoting=quoting), ["p", "q"])
        assert list(zip(cells(table, "p"), cells(table, "q"), strict=True)) == rows
        assert table.line_of(len(rows) - 1) == 2 + sum("".join(row).count("\n") + 1 for row in rows[:-1])

    check()


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(read):
    limit, text = csv.field_size_limit(), "x," * 70_000
    assert cells(read(f'a,b\n1,"{text}"\n'), "b") == [text] and csv.field_size_limit() == limit


@pytest.mark.parametrize("decimal", ["", ".", ","])
def test_a_sheets_numbers_are_exact_whatever_the_decimal_mark(read, decimal):
    numbers = [1.234, -12.5, 1234, 1e-7, 1.5e22, 0.1, 7.0]
    table = read(workbook([["a", "b", "c"], *([number, 1.234, 7.0] for number in numbers)]), decimal=decimal)
    assert table.numbers("a").tolist() == numbers and set(table.numbers("b")) == {1.234}
    assert table.text("c").values == ["7"]


def test_a_sheets_other_cells(read):
    rows = [["note", "day", "ok", "x", "y"], ["a\nb", datetime.date(2024, 1, 2), True, 0.5, "1.250"], []]
    table = read(workbook([*rows, ["c", datetime.datetime(2024, 1, 3, 4, 5), False, "#DIV/0!", "2.500"]]))
    assert (cells(table, "day"), cells(table, "ok")) == (["2024-01-02", "2024-01-03 04:05:00"], ["TRUE", "FALSE"])
    with pytest.raises(DataError, match="row 4, column 'x': '#DIV/0!'"):
        table.numbers("x")
    with pytest.raises(DataError, match="ambiguous"):
        table.numbers("y")


def test_the_sheet_with_the_expected_names_is_read_and_a_tie_is_refused(read, caplog):
    assert_is_the_clean_table(read(workbook([["Notes"], ["By", "Ann"]], TYPED), ["id", "income"]))
    assert not caplog.text
    with pytest.raises(DataError, match="the sheets 'Sheet' and 'Sheet1' fit alike"):
        read(workbook(TYPED, TYPED[:2]), ["id", "income"])


@pytest.mark.parametrize("content", [BODY, CLEAN, "Weights\n\n" + BODY, workbook(TYPED[1:])], ids=range(4))
def test_stated_columns_name_a_file_with_or_without_a_header(read, content):
    assert_is_the_clean_table(read(content, ["income"], columns=ROWS[0]))


def test_stated_columns_lose_no_row(read):
    table = read("tea,,\ncard,milk,cash\nkind,tea,cash\n", ["kind"], columns=["kind", "extra", "paid"])
    assert cells(table, "kind") == ["tea", "card", "kind"]
    for names in (["a", "b", "c"], list("abcde")):
        with pytest.raises(DataError, match=rf"4 columns, and data\.columns names {len(names)}"):
            read(BODY, columns=names)


@pytest.mark.parametrize("first", ["20,tea,small,0,0,card,yes", "20,tea,small,hot,now,card,yes", "1,2,3,4,5,6,7"])
def test_a_missing_header_is_named_as_the_cause(read, first):
    with pytest.raises(DataError, match=r"header.*data\.columns"):
        read("".join(f"{row}{first}\n" for row in range(1, 6)), ["paid"]).find("paid")


def test_codes_for_missing_values_match_however_they_are_written(read):
    table = read("a;b\n-200;n.d.\n-200,0;N.D.\n1,5;3\n-2e2;n.d.\n", ["a"], missing_values=[-200, "n.d."])
    np.testing.assert_array_equal(table.numbers("a"), [np.nan, np.nan, 1.5, np.nan])
    assert table.is_numeric("b") and np.isnan(table.numbers("b")).tolist() == [True, True, False, True]
    table = read(pa.table({"a": pa.array([-999.9, 1], pa.float32())}), missing_values=[-999.9])
    np.testing.assert_array_equal(table.numbers("a"), [np.nan, 1])


def test_spaces_separate_only_where_nothing_else_does(read):
    assert cells(read('site  age\n "New York" 7\nBonn   8 \n', ["site", "age"]), "site") == ["New York", "Bonn"]
    assert read("site age\nNew York\n", ["site age"]).columns == ["site age"]
    assert read("site name,age group\na b,c d\n", ["site", "age"]).columns == ["site name", "age group"]


@pytest.mark.parametrize("block", [1, 7, 30, 2**22])
def test_cells_and_lines_are_right_wherever_blocks_end(read, monkeypatch, block):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", block)
    table = read('Title\n\nnote,x\na,1\n\n"two\n""lines""",2\n5" disk,3\n,\nA,4\nb,oops\n')
    assert cells(table, "note") == ["a", 'two\n"lines"', '5" disk', "A", "b"]
    assert [table.line_of(row) for row in range(5)] == [4, 6, 8, 10, 11]
    with pytest.raises(DataError, match=r"table\.txt, line 11, column 'x': 'oops' is not a number"):
        table.numbers("x")


def test_empty_lines_count_in_a_regular_block(read):
    assert read("a,b\n\n1,2\n\n\n3,4\n").line_of(1) == 6


def test_separators_inside_cells_do_not_mislead(read):
    assert cells(read("id,genres\n1,a|b|c\n2,d|e|f\n"), "genres") == ["a|b|c", "d|e|f"]
    assert read("mass, kg;height, m\n1,5;2,5\n3,5;4,5\n").numbers("height, m").tolist() == [2.5, 4.5]
    assert cells(read('a::b\n"x::y"::1\n'), "a") == ["x::y"]


def test_one_column(read):
    assert cells(read("grade\nA\nGrade\n"), "grade") == ["A", "Grade"]


def test_expected_names_find_the_header_among_rows_as_wide(read):
    table = read("site,Berlin\nyear,2024\nsite,2023\nnorth,1\n", ["site", "2023"])
    assert table.columns == ["site", "2023"] and len(table) == 1


@pytest.mark.parametrize(
    ("content", "as_point", "as_comma"),
    [("a;b\nx;1,234\n", 1234, 1.234), ("a\tb\nx\t1.234\n", 1.234, 1234), ('a,b\nx,"1,234"\n', 1234, 1.234)],
)
def test_an_ambiguous_number_needs_the_option(read, content, as_point, as_comma):
    with pytest.raises(DataError, match=r"line 2, column 'b': '1.234' is ambiguous.*data\.decimal"):
        read(content).numbers("b")
    assert read(content, decimal=".").numbers("b")[0] == as_point
    assert read(content, decimal=",").numbers("b")[0] == as_comma


@pytest.mark.parametrize(
    ("content", "value"), [("a,b\nx,1.234\n", 1.234), ("a;b\n0,5;1.234\n", 1234), ("a;b\n0.5;1.234\n", 1.234)]
)
def test_the_rest_of_the_file_settles_an_ambiguous_number(read, content, value):
    assert read(content).numbers("b")[0] == value


def test_conflicting_decimal_marks_are_refused(read):
    with pytest.raises(DataError, match=r"line 2, column 'b': '1\.5' does not use the decimal mark"):
        read("a;b\nx;1.5\nx;2,5\nx;2,5\n").numbers("b")
    with pytest.raises(DataError, match="ambiguous"):
        read('a,b\n"1,2",1.234\n').numbers("b")
    with pytest.raises(DataError, match=r"'2,5' is not a number with data\.decimal"):
        read("a;b\nx;2,5\n", decimal=".").numbers("b")
    with pytest.raises(ConfigError, match=r"data\.decimal"):
        read(CLEAN, decimal="comma")


@pytest.mark.parametrize("cell", ["kg", "#DIV/0!", "inf", "1e999", "0x10", "1_000", "12 5", "1,23,4", "\uff17"])
def test_one_bad_cell_is_an_error_and_not_a_category(read, cell):
    table = read(f"a;b\nx;{cell}\ny;1\nz;2\n", ["a"])
    assert table.is_numeric("b")
    with pytest.raises(DataError, match=f"line 2, column 'b': '{cell}' is not a"):
        table.numbers("b")


def test_amounts_count_as_numeric_and_dates_do_not(read):
    table = read("share,price,day,dotted,blank\n12%,$5.50,2024-01-02,31.01.2024,\n7%,$6,2024-01-03,01.02.2024,NA\n")
    assert [table.is_numeric(name) for name in table.columns] == [True, True, False, False, False]


def test_find(read):
    table = read("Weight,ab,AB\n1,2,3\n")
    assert table.find(" wEIGHT") == "Weight" and table.find("AB") == "AB"
    with pytest.raises(DataError, match="Did you mean 'Weight'"):
        table.find("wieght")
    with pytest.raises(DataError, match="could be 'ab' or 'AB'"):
        table.find("Ab")


def test_a_column_without_a_name_is_left_out_with_a_warning(read, caplog):
    read(SPELLINGS["empty columns"])
    assert not caplog.text
    read(SPELLINGS["pandas index"])
    assert "left out (column 1)" in caplog.text


def test_total_may_be_a_category(read):
    assert len(read("kind,x\ntotal,1\npart,2\ntotal,3\n")) == 3


REFUSED = {
    "empty": ("", "is empty"),
    "only a mark and separators": ("\ufeff\n;;\n", "is empty"),
    "header alone": (HEADER, "no rows"),
    "header and spaces": (HEADER + "\n  \n", "no rows"),
    "no header": ("1,2,3\n4,5,6\n", "line 1.*Add a header"),
    "short row": (CLEAN + "8,Bonn\n", "line 5: '8,Bonn' has 2 cells"),
    "long row": (CLEAN + "8,Bonn,70,5,100\n", "line 5.*has 5 cells.*quotes"),
    "all rows long": ("id,x\na,1,5\nb,2,5\n", "line 2"),
    "open quote": ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quote is not closed"),
    "two stray quotes": ('a,b\n1,"x\n2,"y\n3,z\n', "line 2: a quote is not closed"),
    "duplicate names": ("a,b,a \n1,2,3\n", "line 1: 2 columns are named 'a'"),
    "header again, reordered": ("a,b\n1,2\nb,a\n3,4\n", "line 3.*another order"),
    "totals": (CLEAN + "Total,,71.375,1248317.75\n", "line 5: 'Total'"),
    "cut utf-16": (CLEAN.encode("utf-16")[:-1], "damaged"),
    "binary": (np.random.default_rng(0).bytes(3000), "binary"),
    "zeros": (bytes(100), "is empty"),
    "empty workbook": (workbook([]), "is empty"),
    "another office file": (archive({"[Content_Types].xml": "<a/>"}), r"no \.xlsx workbook"),
    "totals in a sheet": (workbook([*TYPED, ["Total", None, 1, 2]]), "row 5: 'Total'"),
    "zip of two": (archive({"a.csv": CLEAN, "b.csv": CLEAN}), r"2 data files \(a\.csv, b\.csv\)"),
    "tar": (tar(), "Unpack"),
    **{f"cut {kind}": (SPELLINGS[kind][:-9], "whole copy") for kind in ("gzip", "bz2", "xz", "zip", "workbook")},
    "json": ('[{"a": 1, "b": 2}]', "JSON"),
    "deep json lines": ('{"a": 1}\n{"a": ' + "[" * 5000 + "]" * 5000 + "}", "line 2 nests .* more than 64 levels"),
    "printed by python": (f"{ {'a': 1, 'b': None} }\n", r"line 1 is no JSON object.*json\.dumps"),
    "cut parquet": (b"PAR1\x15\x04\x15\x30" + bytes(30), "damaged or incomplete Parquet"),
    "parquet without rows": (pa.table({"a": pa.array([], pa.int64())}), "no rows"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_cause(read, case):
    content, cause = REFUSED[case]
    with pytest.raises(DataError, match=rf"table\.txt.*{cause}"):
        read(content)


def test_folders_and_missing_files(tmp_path):
    for name in ("b.csv", "a.data", "README.txt", ".DS_Store", "a.names"):
        (tmp_path / name).touch()
    assert [file.name for file in table_files(tmp_path)] == ["a.data", "b.csv"]
    with pytest.raises(DataError, match="is a folder"):
        read_table(tmp_path)
    with pytest.raises(DataError, match="does not exist"):
        read_table(tmp_path / "c.csv")


@pytest.mark.parametrize("unit", limits.LIMITS)
def test_limits(read, monkeypatch, unit):
    monkeypatch.setitem(limits.LIMITS, unit, 2)
    with pytest.raises(DataError, match=f"limit of 2 {unit}"):
        read(CLEAN)
    if "line" not in unit:
        with pytest.raises(DataError, match=f"limit of 2 {unit}"):
            read(pa.table({name: [1, 2, 3] for name in "abc"}))


@pytest.mark.parametrize("encoding", ["", "utf-8"])
@pytest.mark.parametrize("line", [b"1,2\n", b'{"a": 1}\n'])
def test_the_limit_of_bytes_counts_them_unpacked(read, monkeypatch, line, encoding):
    monkeypatch.setitem(limits.LIMITS, "bytes", 1000)
    with pytest.raises(DataError, match="limit of 1,000 bytes"):
        read(gzip.compress(line * 1000), encoding=encoding)


def test_without_pyarrow_the_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.compute", None)
    with pytest.raises(ConfigError, match=r"easyfl_ext\[tables\]"):
        read(CLEAN)


@pytest.mark.skipif(not PARKINSONS.exists(), reason="the Parkinsons telemonitoring data is not beside the checkout")
def test_parkinsons():
    table = read_table(PARKINSONS, ["subject#"])
    assert len(table) == 5875 and len(table.text("subject#").values) == 42
    numbers = np.column_stack([table.numbers(name) for name in table.columns])
    np.testing.assert_array_equal(numbers, np.loadtxt(PARKINSONS, delimiter=",", skiprows=1))
