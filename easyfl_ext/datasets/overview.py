"""The clients' sizes, label mix and tasks, as a table and as pictures."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.missing_tasks import task_shares
from easyfl_ext.datasets.samples import SubsetSamples
from easyfl_ext.datasets.skew import are_images
from easyfl_ext.errors import ConfigError, StorageError
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective
from easyfl_ext.types import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LISTED_CLIENTS = 20
_LISTED_CLASSES = 5
#: So many clients show so many images each.
_SHOWN = 8
_DRAWN_CLIENTS = 100
_MEASURED_CLIENTS = 10_000
_CLASSES_IN_LEGEND = 20
_OUTLINED_CLASSES = 200
#: Of a client whose samples are read lazily, so many show which tasks it has.
_LAZY_SAMPLES = 16


def describe(bundle: DataBundle) -> str:
    """Totals, and a table of the first clients, of an arranged bundle."""
    train, total = bundle.train, len(bundle.train.users)
    splits = {"train": train, "test": bundle.test, "personal test": bundle.client_test, "val": bundle.val}
    totals = ", ".join(f"{name} {data.size():,}" for name, data in splits.items() if data is not None)
    lines = [f"Clients: {total:,}", f"Samples: {totals}"]
    if not total:
        return "\n".join(lines)
    sizes = [train.size(cid) for cid in _first_clients(train, _MEASURED_CLIENTS)]
    scope = f" (the first {len(sizes):,})" if len(sizes) < total else ""
    middle = statistics.median_low(sizes)
    lines += [f"Training samples a client{scope}: least {min(sizes):,}, median {middle:,}, most {max(sizes):,}", ""]

    clients = _first_clients(train, _LISTED_CLIENTS)
    columns = [_column("client", [_printable(cid) for cid in clients], "<")]
    for name, data in splits.items():
        if data is not None and name != "test" and any(map(data.has_client, clients)):
            columns.append(
                _column(name, [f"{data.size(cid) if data.has_client(cid) else 0:,}" for cid in clients], ">")
            )
    if mixes := _label_mixes(train, clients):
        columns.append(_column("classes", [str(len(mix)) for mix in mixes], ">"))
        columns.append(_column("label mix", [_mix_in_words(mix, bundle) for mix in mixes], "<"))
    lines += ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if total > len(clients):
        lines.append(f"... and {total - len(clients):,} more")
    return "\n".join(lines)


def draw(bundle: DataBundle, path: str | Path) -> None:
    """Save a bar for each of the first clients, stacked by class. The suffix picks the format."""
    _save(plot(outline(bundle, may_read_samples=True)), path)


def draw_samples(bundle: DataBundle, path: str | Path) -> Path | None:
    """Where the inputs are images, save a row of them for each of the first clients, in a file beside `path`."""
    from matplotlib.figure import Figure

    train, shown = bundle.train, {}
    with seeded("samples"):
        for cid in filter(train.size, _first_clients(train, _SHOWN)):
            rows = torch.randperm(train.size(cid))[:_SHOWN]
            inputs = [batch[0] for _, batch in train.samples(cid).scan(rows, 1)]
            if not all(map(are_images, inputs)):
                return None
            shown[cid] = [cast(torch.Tensor, x)[0].float() for x in inputs]
    if not shown:
        return None
    # One scale for all, or a tint would not show.
    low, high = torch.cat([image.flatten() for images in shown.values() for image in images]).aminmax()
    figure = Figure((_SHOWN + 1.2, len(shown)), layout="constrained")
    for row, (cid, images) in zip(figure.subplots(len(shown), _SHOWN, squeeze=False), shown.items(), strict=True):
        row[0].set_ylabel(_printable(cid, 16), rotation=0, ha="right", va="center", parse_math=False)
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, image in zip(row, images, strict=False):
            pixels = (image[:3].movedim(0, -1) if len(image) >= 3 else image[0]) - low
            axes.imshow((pixels / ((high - low) or 1)).numpy(), cmap="gray", vmin=0, vmax=1)
    _save(figure, file := Path(path).with_stem(f"{Path(path).stem}_samples"))
    return file


def _save(figure: "Figure", path: str | Path) -> None:
    file, formats = Path(path).expanduser(), figure.canvas.get_supported_filetypes()
    if file.suffix[1:].lower() not in formats:
        raise ConfigError(f"Cannot tell the picture's format from the name {file.name!r}. Use .png, .svg or .pdf.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
    except OSError as error:
        raise StorageError(f"Cannot write {file}: {error.strerror}.") from None


def outline(bundle: DataBundle, may_read_samples: bool = False) -> Tree:
    """The first clients' sizes and label mix, as plain values of a bounded size. A mix is (class, count) pairs."""
    train = bundle.train
    clients = _first_clients(train, _DRAWN_CLIENTS)
    pools = [train.pool] if isinstance(train, IndexedDataset) else map(train.samples, clients)
    is_affordable = may_read_samples or all(pool.labels_are_cheap() for pool in pools)
    mixes = _label_mixes(train, clients) if is_affordable else []
    classes = sorted(set().union(*mixes))
    if len(classes) > _OUTLINED_CLASSES and not may_read_samples:
        mixes, classes = [], []
    return {
        "clients": len(train.users),
        "ids": [_printable(cid) for cid in clients],
        "sizes": [train.size(cid) for cid in clients],
        "mixes": [sorted(mix.items()) for mix in mixes],
        "classes": {str(label): _class_name(label, bundle) for label in classes},
        "shares_test": _shares_test(bundle),
        "unseen_samples": bundle.unseen_test.size() if bundle.unseen_test else 0,
    }


def _shares_test(bundle: DataBundle) -> bool:
    """Whether the clients' test sets, taken together, are the server's."""
    test, parts = bundle.test, bundle.client_test
    if test is not parts and isinstance(test, IndexedDataset) and isinstance(parts, IndexedDataset):
        rows = [torch.cat([*data.rows.values()] or [torch.arange(len(data.pool))]) for data in (test, parts)]
        return test.pool is parts.pool and torch.equal(rows[0].sort().values, rows[1].sort().values)
    return test is parts


def plot(outlined: Mapping[str, Any]) -> "Figure":
    """A bar for each client of an `outline`, stacked by class."""
    from matplotlib.figure import Figure  # Slow to import.

    clients = outlined["ids"]
    figure = Figure(figsize=(min(14, 6 + 0.2 * len(clients)), 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    if outlined["mixes"]:
        _stack(axes, [Counter(dict(mix)) for mix in outlined["mixes"]], outlined["classes"])
    else:
        axes.bar(range(len(clients)), outlined["sizes"])
    _name_clients(axes, outlined)
    axes.set(xlim=(-0.7, len(clients) - 0.3), ylabel="training samples")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def outline_tasks(train: FederatedDataset, objective: Objective) -> dict[str, list[float]]:
    """By task, the share of each of the first clients' samples that have it. Empty where no task is optional."""
    if not (objective.is_multi_task and objective.tasks_with_gaps):
        return {}
    shares = []
    for samples in map(train.samples, _first_clients(train, _DRAWN_CLIENTS)):
        few = SubsetSamples(samples, torch.arange(min(len(samples), _LAZY_SAMPLES)))
        # A sample that cannot be read is for the turn that needs it to report, or to skip.
        try:
            shares.append(task_shares(few if samples.draws_random else samples, objective))
        except Exception:
            return {}
    tasks = list(objective.tasks)[:_OUTLINED_CLASSES]
    return {_printable(task): [round(held.get(task, 1.0), 4) for held in shares] for task in tasks}


def plot_tasks(outlined: Mapping[str, Any]) -> "Figure":
    """A column for each client of an `outline` that has `tasks`, and a row for each task."""
    from matplotlib.figure import Figure

    clients, tasks = outlined["ids"], list(outlined["tasks"])
    figure = Figure((min(10.5, 4.5 + 0.2 * len(clients)), min(9, 1.8 + 0.22 * len(tasks))), layout="constrained")
    axes = figure.subplots()
    # Any share above zero must show, as such a client trains the task.
    shares = np.ma.masked_equal(list(outlined["tasks"].values()), 0)
    image = axes.imshow(shares, cmap="viridis_r", vmin=0, vmax=1, aspect="auto", interpolation="none")
    figure.colorbar(image, label="share of samples")
    _name_clients(axes, outlined)
    named = range(0, len(tasks), 1 + len(tasks) // 51)
    axes.set_yticks(named, [tasks[place] for place in named], size=8, parse_math=False)
    return figure


def _name_clients(axes: "Axes", outlined: Mapping[str, Any]) -> None:
    clients, total = outlined["ids"], outlined["clients"]
    named = range(0, len(clients), 1 + len(clients) // 51)
    axes.set_xticks(named, [clients[place] for place in named], rotation=90, size=8, parse_math=False)
    axes.set_title(f"The first {len(clients)} of {total:,} clients" if total > len(clients) else f"Clients: {total}")


def _first_clients(data: FederatedDataset, limit: int) -> list[str]:
    users = data.users
    return [users[index] for index in range(min(limit, len(users)))]


def _label_mixes(data: FederatedDataset, clients: Sequence[str]) -> list[Counter[int]]:
    """Each client's count by class, or nothing where the targets are not classes."""
    with seeded("labels"):
        if isinstance(data, IndexedDataset):
            # Once for all clients, since a lazy pool may have to read every sample.
            pooled = data.pool.labels()
            labels = [None if pooled is None else pooled[data.rows[cid]] for cid in clients]
        else:
            labels = [data.samples(cid).labels() for cid in clients]
    mixes = [Counter([] if held is None else held.tolist()) for held in labels]
    return mixes if any(mixes) else []


def _printable(text: str, width: int = 32) -> str:
    """`text` on one short line. The middle is left out, since long ids tend to differ at the end."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return shown if len(shown) <= width else f"{shown[: width // 2 - 3]}...{shown[-width // 2 :]}"


def _class_name(label: int, bundle: DataBundle) -> str:
    if label == -100:  # What `cross_entropy` passes over.
        return "missing"
    names = bundle.extra.get("classes")
    return _printable(str(names[label] if isinstance(names, list) and 0 <= label < len(names) else label), 20)


def _column(title: str, cells: list[str], alignment: str) -> list[str]:
    width = max(map(len, [title, *cells]))
    return [f"{cell:{alignment}{width}}" for cell in [title, *cells]]


def _mix_in_words(mix: Counter[int], bundle: DataBundle) -> str:
    largest = sorted(mix, key=lambda label: (-mix[label], label))[:_LISTED_CLASSES]
    shares = [f"{_class_name(label, bundle)}: {mix[label] / mix.total():.0%}" for label in largest]
    return ", ".join([*shares, "..."] if len(mix) > len(shares) else shares).replace(": 0%", ": <1%")


def _stack(axes: "Axes", mixes: list[Counter[int]], names: Mapping[str, str]) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    # One collection, since a patch for each of 100 clients' 100 classes takes seconds.
    boxes, labels = [], []
    for place, mix in enumerate(mixes):
        left, right, top = place - 0.4, place + 0.4, 0
        for label in sorted(mix):
            bottom, top = top, top + mix[label]
            boxes.append([(left, bottom), (right, bottom), (right, top), (left, top)])
            labels.append(label)
    bars, classes = PolyCollection(boxes, linewidths=0, cmap="turbo"), sorted(set(labels))
    axes.add_collection(bars)
    axes.set_ylim(0, 1.03 * max(mix.total() for mix in mixes))
    if len(classes) > _CLASSES_IN_LEGEND:
        bars.set_array(labels)
        axes.figure.colorbar(bars, ax=axes, label="class")
        return
    bars.set_cmap("tab10" if len(classes) <= 10 else "tab20")
    colours = {label: bars.get_cmap()(index) for index, label in enumerate(classes)}
    bars.set_facecolor([colours[label] for label in labels])
    handles = [Patch(color=colours[label]) for label in reversed(classes)]
    legend = axes.figure.legend(handles, ["-"] * len(handles), title="class", loc="outside right upper", fontsize=8)
    # Named afterwards, since a legend drops a name that begins with an underscore.
    for text, label in zip(legend.get_texts(), reversed(classes), strict=True):
        text.set(text=names[str(label)], parse_math=False)
