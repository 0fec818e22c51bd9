"""What a report says, before it has a format. All its strings are plain text."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Number(NamedTuple):
    """A cell with a mean and its spread. It is `flagged` where a baseline is at least as good."""

    mean: str
    spread: str = ""
    flagged: bool = False
    is_best: bool = False

    def __str__(self) -> str:
        return f"{self.mean} ± {self.spread}" if self.spread else self.mean


Cell = str | Number


@dataclass
class ReportTable:
    """`breaks` are the places of the rows that start a new part. `findings` are to stand out more than `notes`."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    breaks: list[int] = field(default_factory=list)
    is_detail: bool = False
    #: Whether it holds the data's own words, which get no display names, and whose letters LaTeX may lack.
    is_quoted: bool = False

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[place], Number) for row in self.rows) for place in range(len(self.header))]

    @property
    def widths(self) -> list[int]:
        """Each column's, in letters, with the gap after it."""
        return [2 + max(len(str(cell)) for cell in column) for column in zip(self.header, *self.rows, strict=True)]

    def blocks(self, width: int) -> list["ReportTable"]:
        """The table in parts of about `width` letters or less. Each repeats the text columns that name the rows."""
        naming, widths = [*self.numeric, True].index(True), self.widths
        room = max(width - sum(widths[:naming]), width // 2)
        parts: list[list[int]] = [[]]
        for place in range(naming, len(widths)):
            if parts[-1] and sum(widths[parts[-1][0] : place + 1]) > room:
                parts.append([])
            parts[-1].append(place)
        return [self._with_columns([*range(naming), *part]) for part in parts] if naming else [self]

    def _with_columns(self, places: list[int]) -> "ReportTable":
        rows = [[row[place] for place in places] for row in self.rows]
        return replace(self, header=[self.header[place] for place in places], rows=rows)

    def renamed(self, display: Callable[[str], str]) -> "ReportTable":
        rows = [[display(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows]
        header, findings = (list(map(display, texts)) for texts in (self.header, self.findings))
        return replace(self, header=header, rows=rows, findings=findings)


@dataclass
class Picture:
    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes
    #: Whether it spans both columns of a page.
    is_wide: bool = True

    @property
    def file(self) -> str:
        return f"figures/{self.name}.pdf"


@dataclass
class Document:
    title: str
    summary: str
    tables: list[ReportTable]
    pictures: list[Picture]

    @property
    def main_tables(self) -> list[ReportTable]:
        return [table for table in self.tables if not table.is_detail]

    def renamed(self, display: Callable[[str], str]) -> "Document":
        """With display names. The details list settings, which stay as they are typed."""
        tables = [table if table.is_detail or table.is_quoted else table.renamed(display) for table in self.tables]
        return replace(self, tables=tables)


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
