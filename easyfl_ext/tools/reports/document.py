"""What a report says, before it has a format. All its strings are plain text."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Number(NamedTuple):
    """A cell with a mean and its spread. It is `flagged` where a baseline is at least as good."""

    mean: str
    spread: str = ""
    flagged: bool = False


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

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[place], Number) for row in self.rows) for place in range(len(self.header))]


@dataclass
class Picture:
    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes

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


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
