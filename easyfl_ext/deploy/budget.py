"""A site's own account of its DP-SGD turns, over all its runs. It trusts no number of the server's."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from easyfl_ext.errors import StorageError
from easyfl_ext.messages import MessageError
from easyfl_ext.privacy.accounting import epsilon_of
from easyfl_ext.privacy.by_sample import SamplePrivacy
from easyfl_ext.storage.files import to_json, write_atomically
from easyfl_ext.types import Tree


class Account:
    """One run's entry in the site's file. `limit` is the (epsilon, delta) that all entries together must keep to."""

    def __init__(self, file: Path, run: str, plan: SamplePrivacy, limit: tuple[float, float] | None) -> None:
        self._file, self._plan, self._limit = file, plan, limit
        self.noise_multiplier, self.steps_a_turn = plan.noise_multiplier, plan.budget.steps // plan.options.turns
        self._run = f"{run} {self.noise_multiplier} {self.steps_a_turn}"

    def admit(self) -> None:
        """Refuse a run whose turns, were it to take them all, would not fit into what is left."""
        if self._limit is None:
            return
        others = [entry for run, entry in self._read().items() if run != self._run]
        spent = [(own["noise_multiplier"], own["sample_rate"], own["steps"] * len(own["turns"])) for own in others]
        budget = replace(self._plan.budget, epsilon=self._limit[0], delta=self._limit[1])
        epsilon = epsilon_of((*spent, (self.noise_multiplier, budget.sample_rate, budget.steps)), budget)
        if epsilon > budget.epsilon:
            raise MessageError(
                f"{'with its earlier runs, ' * bool(spent)}this run would cost the site epsilon {epsilon:.3g} at delta "
                f"{budget.delta:g}, and it allows {budget.epsilon:g}. Lower privacy.epsilon"
            )

    def charge(self, key: bytes) -> None:
        """Before the turn runs. The same `key` gives the same reply, which tells nothing new, and so is free."""
        entries, turn = self._read(), hashlib.sha256(key).hexdigest()[:32]
        mechanism = {"noise_multiplier": self.noise_multiplier, "sample_rate": self._plan.budget.sample_rate}
        turns = entries.setdefault(self._run, mechanism | {"steps": self.steps_a_turn, "turns": []})["turns"]
        if turn in turns:
            return
        if len(turns) >= self._plan.options.turns:
            raise MessageError(f"the site has had the {len(turns)} turns that its noise is set for (privacy.turns)")
        self.admit()
        turns.append(turn)
        write_atomically(self._file, to_json(entries, indent=1).encode())

    def _read(self) -> Tree:
        try:
            return json.loads(self._file.read_bytes()) if self._file.exists() else {}
        except (OSError, ValueError) as error:
            raise StorageError(
                f"{self._file} is damaged ({error}), so the budget left is unknown. Restore it."
            ) from None
