"""Rounds in which the server waits for its whole cohort."""

import time
from typing import Protocol

from easyfl_ext.server.base import ServerDriver


class Schedule(Protocol):
    def advance(self, driver: ServerDriver) -> None:
        """Run the server's stages up to its next global model. Tests, logs and checkpoints follow from outside."""


class SynchronousRounds:
    def advance(self, driver: ServerDriver) -> None:
        server = driver.server
        driver.run("pre_train")
        started = time.perf_counter()
        chosen = driver.run("selection", driver.clients, server.conf.server.clients_per_round)
        if chosen is not None:
            server.selected_clients = list(chosen)
        driver.run("compression")
        driver.run("distribution_to_train")
        if driver.cohort is not None and driver.cohort.sizes:
            driver.run("aggregation")
        server.round_metrics["round_seconds"] = time.perf_counter() - started
        driver.run("post_train")
