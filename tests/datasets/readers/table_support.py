"""A small clinic's table, and short runs on it."""

import csv
from pathlib import Path

import numpy as np

import easyfl_ext
from easyfl_ext.planning.building import load_data
from tests.support import BASE

SETTINGS = {
    **BASE,
    "server.rounds": 2,
    "server.clients_per_round": 3,
    "client.batch_size": 8,
    "client.optimizer.lr": 0.05,
    "data.dataset": "table",
    "data.root": "visits.csv",
    "data.client_column": "site",
    "data.targets": ["weight", "outcome"],
}
FEATURES = {"data.features": ["age", "dose", "ward"]}


def visits(sizes=(("north", 20), ("south", 15), ("west", 10))):
    rng, rows = np.random.default_rng(0), []
    for shift, (site, size) in enumerate(sizes):
        for _ in range(size):
            age, dose = int(rng.integers(20, 90)), round(rng.uniform(0.1, 9), 2)
            weight = round(5000 + 40 * dose + 100 * shift + rng.normal(0, 10), 2)
            outcome = "well" if age < 45 + 10 * shift else "ill"
            ward = "abc"[rng.integers(3)]
            rows.append({"site": site, "age": age, "dose": dose, "ward": ward, "weight": weight, "outcome": outcome})
    return rows


def write(rows, path="visits.csv", without=(), **dialect):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        names = [name for name in rows[0] if name not in without]
        writer = csv.DictWriter(file, names, extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return rows


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def train(settings=None, **top_level):
    return easyfl_ext.run({**SETTINGS, **(settings or {}), **top_level})


def load(settings=None, **top_level):
    """The bundle, and its partition into rows."""
    return load_data(easyfl_ext.load_config({**SETTINGS, **(settings or {}), **top_level}))


def everything(split):
    return split.pool.x, split.pool.y


def joined(rows_by_client):
    return [int(row) for rows in rows_by_client.values() for row in rows]
