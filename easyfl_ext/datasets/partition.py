"""Ways to divide samples among simulated clients. Each sample goes to exactly one."""

import heapq
from dataclasses import dataclass

import numpy as np

from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.seeding import numpy_generator

SPLIT_TYPES = ("iid", "dir", "class", "quantity")
DEFAULT_NUM_OF_CLIENTS = 10


def client_id(index: int) -> str:
    """The id of a simulated client, as EasyFL writes it.

    Args:
        index: its place among the clients, from 0.
    """
    return f"f{index:07d}"


@dataclass(frozen=True)
class Split:
    """A way to divide samples. The fields mean what the config's `data` keys of the same names do."""

    split_type: str = "iid"
    num_of_clients: int = DEFAULT_NUM_OF_CLIENTS
    alpha: float = 0.5
    class_per_client: int = 2
    min_size: int = 10

    def __post_init__(self) -> None:
        if self.split_type not in SPLIT_TYPES:
            raise ConfigError(f"There is no split '{self.split_type}'. {suggest(self.split_type, SPLIT_TYPES)}")
        if self.num_of_clients < 1 or self.class_per_client < 1 or not 0 < self.alpha < np.inf:
            raise ConfigError(f"num_of_clients, class_per_client and alpha must be finite and above 0 in {self}.")

    @property
    def needs_labels(self) -> bool:
        return self.split_type in ("dir", "class")


def partition(split: Split, count: int, labels: np.ndarray | None, seed: int) -> list[np.ndarray]:
    """Each client's positions among `count` samples, in rising order."""
    clients, min_size = split.num_of_clients, split.min_size
    if clients * min_size > count:
        raise DataError(
            f"{count:,} samples cannot give {clients:,} clients {min_size} each. "
            "Lower data.num_of_clients or data.min_size."
        )
    check_fits(clients * ID_BYTES, f"{clients:,} clients", "Lower data.num_of_clients.")
    rng = numpy_generator(seed, "partition", split.split_type)
    if split.split_type == "iid":
        owners = rng.permutation(count) % clients
    elif split.split_type == "quantity":
        sizes = min_size + apportion(count - clients * min_size, rng.dirichlet(np.full(clients, split.alpha)))
        owners = rng.permutation(np.repeat(np.arange(clients), sizes))
    elif labels is None:
        raise DataError(
            f"data.split_type={split.split_type} divides by class, and this data's targets are not class indices. "
            "Use iid or quantity, or give the labels as integers."
        )
    else:
        classes = np.unique(labels, return_inverse=True)[1]
        owners = (_by_dirichlet if split.split_type == "dir" else _by_class)(split, classes, rng)
    return group_positions(owners, clients)


def apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole numbers that add up to `total`, each within one of its share by `weights`."""
    running = np.cumsum(weights, dtype=np.float64)
    return np.diff(np.rint(running / running[-1] * total).astype(np.int64), prepend=0)


def group_positions(keys: np.ndarray, groups: int) -> list[np.ndarray]:
    """For each key from 0 to `groups` - 1, the positions that hold it."""
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=groups))[:-1])


def _by_dirichlet(split: Split, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    clients, class_sizes = split.num_of_clients, np.bincount(classes)
    # NIID-Bench draws again until min_size is met. So does this, but for a bounded amount of work.
    for _ in range(int(np.clip(500_000 // max(1, len(class_sizes) * (clients + 200)), 1, 50))):
        sizes = np.zeros(clients, dtype=np.int64)
        takers = []
        for class_size in class_sizes:
            below_even_share = np.flatnonzero(sizes < len(classes) / clients)
            counts = apportion(class_size, rng.dirichlet(np.full(len(below_even_share), split.alpha)))
            sizes[below_even_share] += counts
            takers.append(np.repeat(below_even_share, counts))
        if sizes.min() >= split.min_size:
            break
    owners = _hand_out(classes, takers, rng)
    if sizes.min() < split.min_size:
        _top_up(owners, classes, sizes, split.min_size, rng)
    return owners


def _hand_out(classes: np.ndarray, takers: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Each sample's owner, given for each class a client for each of its samples."""
    owners = np.empty(len(classes), dtype=np.int64)
    for positions, clients in zip(group_positions(classes, len(takers)), takers, strict=False):
        owners[rng.permutation(positions)] = clients
    return owners


def _top_up(
    owners: np.ndarray, classes: np.ndarray, sizes: np.ndarray, min_size: int, rng: np.random.Generator
) -> None:
    """Move just enough samples to the clients below `min_size`, from the others by what each can spare."""
    lacking = np.maximum(min_size - sizes, 0)
    giving = apportion(int(lacking.sum()), np.maximum(sizes - min_size, 0))
    held = group_positions(owners, len(sizes))
    moved = np.concatenate([rng.permutation(held[donor])[: giving[donor]] for donor in np.flatnonzero(giving)])
    # Sorted by class, so that a client that is topped up stays skewed.
    moved = moved[np.argsort(classes[moved], kind="stable")]
    receivers = rng.permutation(len(sizes))
    owners[moved] = np.repeat(receivers, lacking[receivers])


def _by_class(split: Split, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    clients, class_sizes = split.num_of_clients, np.bincount(classes)
    holder_counts = _holder_counts(split, class_sizes)
    holders = [np.empty(0, dtype=np.int64)] * len(class_sizes)
    classes_held = np.zeros(clients)
    for label in rng.permutation(len(class_sizes)):
        # Those with the fewest classes so far come first, so all end with the same number.
        holders[label] = np.argsort(classes_held + rng.random(clients))[: holder_counts[label]]
        classes_held[holders[label]] += 1
    takers = [np.resize(members, size) for members, size in zip(holders, class_sizes, strict=True)]
    if np.bincount(np.concatenate(takers), minlength=clients).min() < split.min_size:
        takers = _takers_that_meet_min_size(split, holders, class_sizes)
    return _hand_out(classes, takers, rng)


def _holder_counts(split: Split, class_sizes: np.ndarray) -> np.ndarray:
    """How many clients hold each class: at least one, and more for larger classes."""
    clients, each, total = split.num_of_clients, split.class_per_client, len(class_sizes)
    if each > total:
        raise DataError(f"data.class_per_client is {each}, but the data has only {total} classes. Lower it.")
    if clients * each < total:
        raise DataError(
            f"{clients} clients with {each} classes each cannot hold all {total} classes. "
            f"Raise data.class_per_client to {-(-total // clients)}, or raise data.num_of_clients."
        )
    limits = np.minimum(class_sizes, clients)
    if limits.sum() < clients * each:
        raise DataError(
            f"The classes have too few samples to give {clients:,} clients {each} classes each. "
            "Lower data.num_of_clients or data.class_per_client."
        )
    counts = np.ones(total, dtype=np.int64)
    largest_shares = [(-float(size), label) for label, size in enumerate(class_sizes) if limits[label] > 1]
    heapq.heapify(largest_shares)
    for _ in range(clients * each - total):
        label = heapq.heappop(largest_shares)[1]
        counts[label] += 1
        if counts[label] < limits[label]:
            heapq.heappush(largest_shares, (-float(class_sizes[label] / counts[label]), label))
    return counts


def _takers_that_meet_min_size(split: Split, holders: list[np.ndarray], class_sizes: np.ndarray) -> list[np.ndarray]:
    """Uneven shares of each class among its holders, found as a flow from the classes to the clients."""
    from scipy.sparse import csgraph, csr_matrix  # Slow to import, and rarely needed.

    clients, total = split.num_of_clients, len(holders)
    source, sink = clients + total, clients + total + 1
    holder_counts = np.array([len(members) for members in holders])
    class_nodes, need = clients + np.arange(total), split.min_size - split.class_per_client
    tails = np.concatenate([np.repeat(class_nodes, holder_counts), np.full(total, source), np.arange(clients)])
    heads = np.concatenate([*holders, class_nodes, np.full(clients, sink)])
    # Every holder has one sample of its class from the start; the flow places the rest.
    room = np.concatenate([np.full(holder_counts.sum(), need), class_sizes - holder_counts, np.full(clients, need)])
    graph = csr_matrix((room.astype(np.int32), (tails, heads)), shape=(sink + 1, sink + 1))
    result = csgraph.maximum_flow(graph, source, sink)
    if result.flow_value < clients * need:
        raise DataError(
            f"With {split.class_per_client} classes each, some of the {clients:,} clients get fewer than "
            f"{split.min_size} samples. Lower data.min_size or data.num_of_clients, or raise data.class_per_client."
        )
    takers = []
    for node, members, size in zip(class_nodes, holders, class_sizes, strict=True):
        placed = np.repeat(members, 1 + result.flow[[node]].toarray()[0, members])
        takers.append(np.concatenate([placed, np.resize(members, size - len(placed))]))
    return takers
