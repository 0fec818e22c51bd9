"""Synchronous rounds that keep to a privacy budget. `coordinator/privacy.py` has refused whatever would not."""

import math
from dataclasses import dataclass

import torch

from easyfl_ext.config.settings import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.privacy import dpsgd, guarantee
from easyfl_ext.privacy.accounting import Budget, close_epsilon
from easyfl_ext.privacy.gaussian import GaussianRound
from easyfl_ext.privacy.streams import key_of_seed, poisson_sample, portable_key, secret_streams
from easyfl_ext.schedules.synchronous import SynchronousRounds
from easyfl_ext.server.base import ServerDriver
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.server.handles import ClientHandle, cid_of
from easyfl_ext.types import Tree

#: An answer takes the accountant longer than many a round, so a run asks only this often.
MOST_READINGS = 10


@dataclass
class PrivateRounds(SynchronousRounds):
    """What is kept from round to round, such as the `steps` spent, is in the federation's `schedule_state`."""

    #: The section `privacy`.
    options: Settings
    rounds: int
    #: Its epsilon is infinite for a run without noise.
    budget: Budget
    noise_multiplier: float
    #: What the summary says of the guarantee, beside its numbers.
    claims: Tree

    def advance(self, driver: ServerDriver) -> None:
        state = driver.federation.schedule_state
        if "steps" not in state:
            state.update(steps=0, noise_multiplier=self.noise_multiplier, clip_norm=self.options.clip_norm, turns={})
        super().advance(driver)
        if (driver.current_round + 1) % math.ceil(self.rounds / MOST_READINGS) == 0:
            self.finish(driver)

    def finish(self, driver: ServerDriver) -> None:
        state = driver.federation.schedule_state
        if state["noise_multiplier"]:
            epsilon = close_epsilon(state["steps"], state["noise_multiplier"], self.budget)
            driver.server.track("privacy/epsilon", epsilon)
            self._report(driver, epsilon)

    def _charge(self, driver: ServerDriver, steps: int) -> None:
        """Before anything is released. Until the next reading, the summary has the whole budget as its bound."""
        driver.federation.schedule_state["steps"] = steps
        self._report(driver, self.budget.epsilon if self.noise_multiplier else None)

    def _report(self, driver: ServerDriver, epsilon: float | None) -> None:
        state, budget = driver.federation.schedule_state, self.budget
        driver.server.summary["privacy"] = {
            "epsilon": epsilon,
            "delta": budget.delta,
            "unit": self.options.unit,
            "noise_multiplier": state["noise_multiplier"],
            "sample_rate": budget.sample_rate,
            "steps": state["steps"],
            "most_steps": budget.steps,
            "relation": guarantee.RELATION if self.options.unit == "client" else guarantee.ZERO_OUT,
            **self.claims,
            "calibration": "accountant",
            "clip_norm": state["clip_norm"],
            "noise_std": state["noise_multiplier"] * state["clip_norm"],
        }

    def _key(self, driver: ServerDriver) -> bytes:
        if self.options.noise_seed is not None:
            return key_of_seed(self.options.noise_seed)
        # Without noise there is no secret, and the seed repeats the run.
        return driver.federation.secret() if self.noise_multiplier else key_of_seed(driver.federation.seed)


@dataclass
class ClientPrivateRounds(PrivateRounds):
    """A secret Poisson sample trains, and the server's mathematics sees only the noisy sum over a fixed count."""

    expected_clients: int

    def select(self, driver: ServerDriver) -> None:
        """The cohort is drawn in `gather`, so that no hook ever finds it."""

    def gather(self, driver: ServerDriver) -> bool:
        server, federation, round_id = driver.server, driver.federation, driver.current_round
        state, key, cids = federation.schedule_state, self._key(driver), federation.transport.clients("train")
        self._charge(driver, round_id + 1)
        tags, federation.private_norm = list(driver.run("figures_acted_on")), state["clip_norm"]
        places = poisson_sample(len(cids), self.budget.sample_rate, secret_streams(key, ("cohort", round_id))[0])
        server.selected_clients = [ClientHandle(federation, cids[place]) for place in places]
        super().gather(driver)
        server.selected_clients = []
        cohort = self._checked(driver)
        mechanism = GaussianRound(self.options, state["noise_multiplier"], self.expected_clients)
        release = mechanism.release(cohort, state["clip_norm"], tags, key, round_id)
        still = {name: torch.zeros_like(cohort.start[name], dtype=torch.float64) for name in cohort.layout.buffers}
        sums = {tag: (mean * self.expected_clients, self.expected_clients) for tag, mean in release.figures.items()}
        cohort.keep_only(release.update | still, Metrics.of_plain({"sums": sums, "tallies": {}, "kept": {}}))
        server.round_metrics |= cohort.tracked.means()
        server.round_metrics |= {"privacy/clip_norm": state["clip_norm"], "privacy/noise_std": release.noise_std}
        state["clip_norm"] = mechanism.next_clip_norm(state["clip_norm"], release)
        return True

    def _checked(self, driver: ServerDriver) -> Cohort:
        """The round's cohort, unless code that the checks could not see into has changed what it is."""
        cohort, warn = driver.cohort, driver.federation.warn_once
        if cohort is None or cohort.models or cohort.aggregate.rule.holds_updates:
            raise ConfigError("A private round needs the plain sum of the updates. Do not change the rule in a hook.")
        if cohort.aggregate.extras:
            raise ConfigError("A client sent extras, which have no noise. Leave them out, or set privacy.unit=sample.")
        if cohort.layout.buffers:
            mean = cohort.aggregate.result({})
            if changed := next((name for name in cohort.layout.buffers if name in mean and mean[name].any()), None):
                warn(f"Clients change the buffer '{changed}'. It has no noise, so the global model's stays as it is.")
        return cohort


@dataclass
class SamplePrivateRounds(PrivateRounds):
    """Clients add the noise. A turn counts when it is handed out, whether or not its upload arrives and is accepted."""

    def gather(self, driver: ServerDriver) -> bool:
        server, state = driver.server, driver.federation.schedule_state
        turns, steps = state["turns"], self.budget.steps // self.options.turns
        selected = {cid_of(client): client for client in server.selected_clients}
        admitted = {cid: client for cid, client in selected.items() if turns.get(cid, 0) < self.options.turns}
        if len(admitted) < len(selected):
            driver.federation.warn_once(
                f"Clients that have had their {self.options.turns} turns (privacy.turns) are left out from then on."
            )
        turns.update({cid: turns.get(cid, 0) + 1 for cid in admitted})
        self._charge(driver, max([state["steps"], *(turns[cid] * steps for cid in admitted)]))
        server.selected_clients = list(admitted.values())
        # Checkpoints hold the broadcast, so the key is in it for this stage alone.
        terms = {"key": portable_key(self._key(driver)), "noise_multiplier": state["noise_multiplier"], "steps": steps}
        server.broadcast[dpsgd.TERMS] = terms
        try:
            return super().gather(driver)
        finally:
            del server.broadcast[dpsgd.TERMS]
