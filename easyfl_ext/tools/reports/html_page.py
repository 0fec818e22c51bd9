"""A report as one HTML page that loads nothing and runs no script."""

import base64
import html

from easyfl_ext.tools.reports.document import Cell, Document, Picture, ReportTable, printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
#: The letters of a table that fit across the page.
_PAGE_WIDTH = 112
_STYLE = """
body { margin: 0 auto; max-width: 68rem; padding: 2rem 1rem 4rem; color: #1c2430; background: #fff;
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: break-word; }
h1 { margin: 0; font-size: 1.7rem; }
h2 { margin: 2.4rem 0 .6rem; font-size: 1.15rem; }
nav { display: flex; flex-wrap: wrap; gap: .2rem 1.1rem; padding: .6rem 0; border-block: 1px solid #dde2e8; }
nav a { color: #1a5fa8; font-size: .88rem; text-decoration: none; }
nav a:hover { text-decoration: underline; }
.note { margin: .5rem 0; color: #566170; font-size: .9rem; }
.findings { margin: .6rem 0 .8rem; padding: .5rem .9rem; border-left: 4px solid #c2620a; background: #fdf4e7; }
.findings p { margin: .2rem 0; }
.scroll { overflow-x: auto; margin-bottom: .8rem; }
table { border-collapse: collapse; border-block: 2px solid #1c2430; font-size: .92rem; }
th, td { padding: .3rem .75rem; text-align: left; vertical-align: top; }
th { border-bottom: 1px solid #1c2430; font-weight: 600; vertical-align: bottom; }
tr.break td { border-top: 1px solid #98a2b0; }
tbody tr:hover { background: #f2f5f9; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
td.number { white-space: nowrap; }
.spread { color: #566170; font-size: .85em; }
.flag { display: inline-block; width: .8em; margin-right: -.8em; color: #b45309; font-weight: 700; }
img { display: block; max-width: 100%; height: auto; zoom: 1.45; }
details { margin-top: 1.6rem; }
summary { cursor: pointer; font-weight: 600; }
@media print { nav { display: none; } section { break-inside: avoid; } }
"""


def as_html(document: Document) -> str:
    shown: list[ReportTable | Picture] = [
        *(table for table in document.tables if not table.is_detail),
        *document.pictures,
    ]
    links = "".join(f'<a href="#part{place}">{_text(part.title)}</a>' for place, part in enumerate(shown))
    sections = [
        f'<section id="part{place}"><h2>{_text(part.title)}</h2>\n'
        f"{_table(part) if isinstance(part, ReportTable) else _picture(part)}</section>"
        for place, part in enumerate(shown)
    ]
    details = [
        f"<details><summary>{_text(table.title)}</summary>\n{_table(table)}</details>"
        for table in document.tables
        if table.is_detail
    ]
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(document.title)}</title><style>{_STYLE}</style>",
    ]
    top = f"<h1>{_text(document.title)}</h1>{_note(document.summary)}<nav>{links}</nav>"
    page = ['<!doctype html><html lang="en"><head>', *head, "</head><body>", top, *sections, *details, "</body></html>"]
    return "\n".join(page) + "\n"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _note(text: str) -> str:
    return f'<p class="note">{_text(text)}</p>' if text else ""


def _table(table: ReportTable) -> str:
    findings = "".join(f"<p>{_text(finding)}</p>" for finding in table.findings)
    blocks = "".join(map(_block, table.blocks(_PAGE_WIDTH)))
    return (f'<div class="findings">{findings}</div>' if findings else "") + blocks + _note(" ".join(table.notes))


def _block(table: ReportTable) -> str:
    kinds = [' class="number"' if is_numeric else "" for is_numeric in table.numeric]
    header = "".join(f"<th{kind}>{_text(title)}</th>" for kind, title in zip(kinds, table.header, strict=True))
    rows = "".join(
        ('<tr class="break">' if place in table.breaks else "<tr>")
        + "".join(f"<td{kind}>{_cell(cell)}</td>" for kind, cell in zip(kinds, row, strict=True))
        + "</tr>\n"
        for place, row in enumerate(table.rows)
    )
    return f'<div class="scroll"><table><thead><tr>{header}</tr></thead><tbody>\n{rows}</tbody></table></div>'


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return _text(cell)
    spread = f' <span class="spread">± {cell.spread}</span>' if cell.spread else ""
    flag = '<span class="flag" title="No better than a baseline">†</span>' if cell.flagged else ""
    return (f"<strong>{_text(cell.mean)}</strong>" if cell.is_best else _text(cell.mean)) + spread + flag


def _picture(picture: Picture) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.svg).decode()}"
    return f'<img alt="{_text(picture.title)}" src="{source}">{_note(f"{picture.caption} As PDF: {picture.file}")}'
