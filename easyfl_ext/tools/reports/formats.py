"""A report for a terminal, as Markdown and as LaTeX. Users' text is escaped so that it stays text."""

import re
from collections.abc import Callable

from easyfl_ext.tools.reports.document import Cell, Document, Number, ReportTable, printable

_MARKDOWN_ENTITIES = {letter: f"&#{ord(letter)};" for letter in "$~|@"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    # Braces keep a bracket or a star from being read as an argument of the line break before it.
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}"},
    **{"±": r"$\pm$", "†": r"$^\dagger$", "↓": r"$\downarrow$", "↑": r"$\uparrow$", "Δ": r"$\Delta$"},
}
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
#: The letters that fit across a terminal, a page, and one of a page's two columns.
_TEXT_WIDTH, _PAGE_WIDTH, _COLUMN_WIDTH = 160, 130, 64


def as_text(document: Document) -> str:
    parts = [printable(document.summary)]
    for table in document.main_tables:
        blocks = []
        for block in table.blocks(_TEXT_WIDTH):
            header, *rows = ("  ".join(cells).rstrip() for cells in _aligned(block, printable))
            blocks.append("\n".join([header, *_ruled(table, rows, "-" * max(map(len, [header, *rows])))]))
        remarks = map(printable, [*table.notes, *table.findings])
        parts.append("\n".join([printable(table.title), "\n\n".join(blocks), *remarks]))
    return "\n\n".join(parts)


def as_markdown(document: Document) -> str:
    parts = [f"# {_markdown(document.title)}", _markdown(document.summary)]
    for table in document.main_tables:
        parts.append(f"## {_markdown(table.title)}")
        for block in table.blocks(_TEXT_WIDTH):
            header, *rows = _aligned(block, _markdown, "**{}**")
            rule = [
                "-" * max(2, len(cell) - 1) + (":" if is_numeric else "-")
                for cell, is_numeric in zip(header, block.numeric, strict=True)
            ]
            parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)))
        parts += [_markdown(" ".join(table.notes)), *(f"**{_markdown(finding)}**" for finding in table.findings)]
    if document.pictures:
        parts += ["## Figures", "\n".join(f"- [{_markdown(p.title)}]({p.file})" for p in document.pictures)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(document: Document) -> str:
    opening = r"% Tables to \input in a document that has \usepackage{booktabs,graphicx}."
    tables = [_latex_table(table) for table in document.main_tables if not table.is_quoted]
    return "\n\n".join([opening, *tables]) + "\n"


def as_preview(document: Document) -> str:
    """A whole document in two columns, with the tables and the figures."""
    lines = [r"\documentclass[twocolumn]{article}", r"\usepackage[margin=0.75in,columnsep=0.25in]{geometry}"]
    lines += [r"\usepackage{booktabs,graphicx}", r"\extrafloats{200}", r"\begin{document}", r"\input{report.tex}"]
    for picture in document.pictures:
        graphic = rf"\includegraphics[width=\linewidth,height=0.9\textheight,keepaspectratio]{{{picture.file}}}"
        caption = rf"\caption{{{_latex(f'{picture.title}. {picture.caption}')}}}"
        lines += ["", _float("figure", picture.is_wide, [graphic, caption])]
    return "\n".join([*lines, r"\end{document}", ""])


def _latex_table(table: ReportTable) -> str:
    """The blocks shrink as one, so that their letters have one size."""
    lines = [rf"\caption{{{_latex(table.title)}.}}", r"\small", _SHRINK_TO_FIT + r"{\begin{tabular}{@{}l@{}}"]
    for block in table.blocks(_PAGE_WIDTH):
        header, *rows = (f"{' & '.join(cells)} \\\\" for cells in _aligned(block, _latex, r"\textbf{{{}}}"))
        columns = "".join("r" if is_numeric else "l" for is_numeric in block.numeric)
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, *_ruled(table, rows, r"\midrule")]
        lines += [r"\bottomrule", r"\end{tabular} \\ \addlinespace"]
    lines.append(r"\end{tabular}}")
    if remarks := " ".join([*table.notes, *table.findings]):
        lines.append(rf"\par{{\footnotesize {_latex(remarks)}\par}}")
    return _float("table", sum(table.widths) > _COLUMN_WIDTH, lines)


def _float(kind: str, is_wide: bool, lines: list[str]) -> str:
    name = kind + "*" * is_wide
    return "\n".join([rf"\begin{{{name}}}", r"\centering", *lines, rf"\end{{{name}}}"])


def _ruled(table: ReportTable, rows: list[str], rule: str) -> list[str]:
    """With `rule` under the header and between the table's parts."""
    for place in reversed([0, *table.breaks]):
        rows.insert(place, rule)
    return rows


def _aligned(table: ReportTable, escape: Callable[[str], str], bold: str = "{}") -> list[list[str]]:
    """The header and the rows, in columns of even width. `bold` is the format of a best mean."""

    def spell(cell: Cell, has_flags: bool) -> str:
        if isinstance(cell, str):
            return escape(cell)
        rest = str(cell).removeprefix(cell.mean) + ("†" if cell.flagged else " " * has_flags)
        return (bold if cell.is_best else "{}").format(escape(cell.mean)) + escape(rest)

    columns = []
    for place, (title, is_numeric) in enumerate(zip(table.header, table.numeric, strict=True)):
        cells = [row[place] for row in table.rows]
        has_flags = any(isinstance(cell, Number) and cell.flagged for cell in cells)
        texts = [spell(cell, has_flags) for cell in (title, *cells)]
        width = max(map(len, texts))
        columns.append([text.rjust(width) if is_numeric else text.ljust(width) for text in texts])
    return [list(cells) for cells in zip(*columns, strict=True)]


def _markdown(text: str) -> str:
    # An underscore inside a word is no markup.
    escaped = re.sub(r"[\\`*\[\]#{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    escaped = "".join(_MARKDOWN_ENTITIES.get(letter, letter) for letter in escaped)
    # Nor does an address become a link, or the start of a line a list.
    escaped = re.sub(r"(?i)(?<=www)\.|:(?=//)", lambda found: f"&#{ord(found[0])};", escaped)
    return re.sub(r"^(\s*\d*)([-+.)])(?=\s)", r"\1\\\2", escaped)


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(letter, letter) for letter in printable(text))
    without_ligatures = re.sub(r"([-'])(?=\1)", r"\1{}", escaped)
    return re.sub(r'"([^"]*)"', r"{``}\1{''}", without_ligatures).replace('"', r"\texttt{\char34}")
