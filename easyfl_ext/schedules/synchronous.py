"""Rounds in which the server waits for its whole cohort."""

import time
from contextlib import ExitStack
from typing import Protocol

from easyfl_ext.server.driver import ServerDriver


class Schedule(Protocol):
    def advance(self, driver: ServerDriver) -> None:
        """Run the server's stages up to its next global model. Tests, logs and checkpoints follow from outside."""

    def finish(self, driver: ServerDriver) -> None:
        """The round that has just ended is the last, and has yet to be logged."""


class SynchronousRounds:
    def advance(self, driver: ServerDriver) -> None:
        driver.run("pre_train")
        started = time.perf_counter()
        if not any(feature.hides_cohort for feature in driver.features):
            self.select(driver)
        driver.run("compression")
        if self.gather(driver):
            driver.aggregate()
        for feature in driver.features:
            feature.after_round()
        driver.figures["round_seconds"] = time.perf_counter() - started
        driver.run("post_train")

    def select(self, driver: ServerDriver) -> None:
        clients, count = driver.clients, driver.server.conf.server.clients_per_round
        for feature in driver.features:
            clients, count = feature.candidates(clients, count)
        chosen = driver.run("selection", clients, count)
        if chosen is not None:
            driver.selected = list(chosen)

    def gather(self, driver: ServerDriver) -> bool:
        """Have the cohort train. Returns whether there is an update to apply."""
        with ExitStack() as stack:
            for feature in driver.features:
                stack.enter_context(feature.around_training())
            driver.run("distribution_to_train")
        if (cohort := driver.cohort) is None:
            return False
        for feature in driver.features:
            feature.after_sum(cohort)
        return bool(cohort.sizes) or cohort.is_released

    def finish(self, driver: ServerDriver) -> None:
        for feature in driver.features:
            feature.after_last_round()
