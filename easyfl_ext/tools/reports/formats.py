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


def as_text(document: Document) -> str:
    parts = [printable(document.summary)]
    for table in document.main_tables:
        header, *rows = ("  ".join(cells).rstrip() for cells in _aligned(table, printable))
        for place in reversed([0, *table.breaks]):
            rows.insert(place, "-" * max(map(len, [header, *rows])))
        parts.append(
            "\n".join([printable(table.title), header, *rows, *map(printable, [*table.notes, *table.findings])])
        )
    return "\n\n".join(parts)


def as_markdown(document: Document) -> str:
    parts = [f"# {_markdown(document.title)}", _markdown(document.summary)]
    for table in document.main_tables:
        header, *rows = _aligned(table, _markdown)
        rule = [
            "-" * max(2, len(cell) - 1) + (":" if is_numeric else "-")
            for cell, is_numeric in zip(header, table.numeric, strict=True)
        ]
        parts += [
            f"## {_markdown(table.title)}",
            "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)),
        ]
        parts += [_markdown(" ".join(table.notes)), *(f"**{_markdown(finding)}**" for finding in table.findings)]
    if document.pictures:
        parts += ["## Figures", "\n".join(f"- [{_markdown(p.title)}]({p.file})" for p in document.pictures)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(document: Document) -> str:
    parts = [r"% Tables to \input in a document that has \usepackage{booktabs,graphicx}."]
    for table in document.main_tables:
        header, *rows = (f"{' & '.join(cells)} \\\\" for cells in _aligned(table, _latex))
        for place in reversed([0, *table.breaks]):
            rows.insert(place, r"\midrule")
        caption = _latex(" ".join([f"{table.title}.", *table.notes, *table.findings]))
        columns = "".join("r" if is_numeric else "l" for is_numeric in table.numeric)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, *rows, r"\bottomrule", r"\end{tabular}}"]
        parts.append("\n".join([*opening, _SHRINK_TO_FIT + "{%", *body, r"\end{table}"]))
    return "\n\n".join(parts) + "\n"


def _aligned(table: ReportTable, escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows, in columns of even width."""
    columns = []
    for place, (title, is_numeric) in enumerate(zip(table.header, table.numeric, strict=True)):
        cells = [row[place] for row in table.rows]
        has_flags = any(isinstance(cell, Number) and cell.flagged for cell in cells)
        texts = [escape(text) for text in (title, *(_spell(cell, has_flags) for cell in cells))]
        width = max(map(len, texts))
        columns.append([text.rjust(width) if is_numeric else text.ljust(width) for text in texts])
    return [list(cells) for cells in zip(*columns, strict=True)]


def _spell(cell: Cell, has_flags: bool) -> str:
    if isinstance(cell, str):
        return cell
    flag = "†" if cell.flagged else " " * has_flags
    return f"{cell.mean} ± {cell.spread}{flag}" if cell.spread else cell.mean + flag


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
