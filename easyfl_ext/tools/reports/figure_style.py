"""What a report's figures share: their style, their legends and their two file formats."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter

from easyfl_ext.tools.reports.document import Picture, printable
from easyfl_ext.types import Tree

_STYLE: Any = {
    # Users' names may hold dollar signs.
    **{"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False},
    # Publishers refuse the default Type 3 fonts.
    **{"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "easyfl_ext"},
    **{"font.size": 8, "axes.titlesize": 8, "axes.spines.top": False, "axes.spines.right": False},
    **{"legend.frameon": False, "grid.color": "#e6e9ee", "axes.axisbelow": True, "axes.formatter.useoffset": False},
}
_DASHES = ("-", "--", "-.")
_BASELINE_DASHES = (":", (0, (6, 3)), (0, (6, 2, 1, 2, 1, 2)))
MOST_LINES = 10 * len(_DASHES)
Style = Tree
#: The inches across one of a paper's two columns, and across both.
_COLUMN, _PAGE = 3.3, 6.9


@contextmanager
def drawing(columns: int = 2) -> Iterator[None]:
    """Within it, no figure is wider than so many of a paper's columns."""
    size = {"figure.figsize": (_COLUMN if columns == 1 else _PAGE, _COLUMN)}
    with matplotlib.rc_context(_STYLE | size), warnings.catch_warnings():
        # The page's text is drawn by the browser, which has more fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def line_style(place: int) -> Style:
    return {"color": matplotlib.colormaps["tab10"](place % 10), "linestyle": _DASHES[place // 10 % len(_DASHES)]}


def baseline_style(place: int) -> Style:
    return {"color": "#444444", "linewidth": 1.1, "linestyle": _BASELINE_DASHES[place % len(_BASELINE_DASHES)]}


def _fitted(width: float) -> float:
    return _COLUMN if width < _PAGE * 0.6 else matplotlib.rcParams["figure.figsize"][0]


def panels(count: int, height: float = 2.2, width: float = _COLUMN) -> tuple[Figure, list[Axes]]:
    """A grid of panels, each `height` inches high. They are about `width` wide, or narrower where there are many."""
    across = _fitted(count * width)
    most = round(across / (width if count < 3 else 2.3 if count < 10 else 1.7))
    rows = math.ceil(count / max(1, most))
    columns = math.ceil(count / rows)
    figure = Figure((across, rows * (height if count < 10 else 0.7 * height)), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for panel in axes:
        panel.grid(True)
    return figure, axes


def shorten(text: str, width: int = 60) -> str:
    shown = printable(text)
    return shown if len(shown) <= width else f"{shown[: width // 2 - 1]}…{shown[-width // 2 :]}"


def add_legend(figure: Figure, styles: Mapping[str, Style]) -> None:
    names = [shorten(name) for name in styles]
    if not names:
        return
    width, height = figure.get_size_inches()
    columns = max(1, min(len(names), int(width / (0.5 + 0.06 * max(map(len, names))))))
    figure.set_size_inches(width, height + 0.1 + 0.17 * math.ceil(len(names) / columns))
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(handles, ["-"] * len(names), loc="outside lower center", ncols=columns)
    # Named afterwards, since a legend drops a name that begins with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def make_logarithmic(panel: Axes, direction: str, unit: str = "") -> None:
    """With labels that need no mathematics."""
    panel.set(**{f"{direction}scale": "log"})
    axis = getattr(panel, f"{direction}axis")
    axis.set_major_formatter(EngFormatter(unit) if unit else FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def numbered(name: str, place: int) -> str:
    return f"{name}-{place + 1}" if place else name


def as_picture(figure: Figure, name: str, title: str, caption: str) -> Picture:
    """The figure becomes as wide as one column or two, so that a paper shows its letters at their own size."""
    width = _fitted(figure.get_figwidth())
    figure.set_figwidth(width)
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    # The layout is the slow part, and one serves both files.
    figure.set_layout_engine("none")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(name, title, caption, svg.getvalue(), pdf.getvalue(), is_wide=width > _COLUMN)
