"""Rounds in which the server waits for its whole cohort."""

import time
from typing import Protocol

from easyfl_ext.server.base import ServerDriver


class Schedule(Protocol):
    def advance(self, driver: ServerDriver) -> None:
        """Run the server's stages up to its next global model. Tests, logs and checkpoints follow from outside."""

    def finish(self, driver: ServerDriver) -> None:
        """The round that has just ended is the last, and has yet to be logged."""


class SynchronousRounds:
    def advance(self, driver: ServerDriver) -> None:
        driver.run("pre_train")
        started = time.perf_counter()
        self.select(driver)
        driver.run("compression")
        if self.gather(driver):
            driver.run("aggregation")
        if (clock := driver.federation.clock) is not None:
            driver.server.round_metrics["clock/seconds"] = clock.now
            if clock.is_selective:
                driver.server.round_metrics["clock/late"] = driver.cohort.late if driver.cohort else 0
        driver.server.round_metrics["round_seconds"] = time.perf_counter() - started
        driver.run("post_train")

    def select(self, driver: ServerDriver) -> None:
        clients, count = driver.clients, driver.server.conf.server.clients_per_round
        if (clock := driver.federation.clock) is not None:
            clients, count = clock.candidates(clients), clock.to_start(count)
        chosen = driver.run("selection", clients, count)
        if chosen is not None:
            driver.server.selected_clients = list(chosen)

    def gather(self, driver: ServerDriver) -> bool:
        """Have the cohort train. Returns whether there is an update to apply."""
        driver.run("distribution_to_train")
        return driver.cohort is not None and bool(driver.cohort.sizes)

    def finish(self, driver: ServerDriver) -> None:
        pass
