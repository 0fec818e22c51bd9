"""How simulated time joins a run: under the section `clock`, and for any asynchronous server."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from omegaconf import DictConfig

from easyfl_ext.clock.asynchronous import AsynchronousRounds
from easyfl_ext.clock.devices import Fleet
from easyfl_ext.clock.fleet import GENERATED, make_fleet
from easyfl_ext.clock.timing import Clock
from easyfl_ext.config.resolve import built_in_section
from easyfl_ext.config.settings import escaped
from easyfl_ext.conflicts import Combination, Setting, Trait, in_use, refuse
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.planning.plan import Feature, RunPlan
from easyfl_ext.schedules import AsynchronousServer, Schedule
from easyfl_ext.server.aggregation import Aggregate, Rule
from easyfl_ext.server.base import BaseServer
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.server.handles import ClientHandle
from easyfl_ext.transport.base import SummedChunk

logger = logging.getLogger(__name__)


class SimulatedTime(Feature):
    """A stored run opens without its devices, and so without its trace file. They are made when it trains."""

    _fleet: Fleet | None = None
    _clock: Clock
    _is_running = False

    @classmethod
    def is_on(cls, conf: DictConfig, server_class: type[BaseServer]) -> bool:
        return built_in_section(conf, "clock") is not None or issubclass(server_class, AsynchronousServer)

    def traits(self) -> dict[Trait, str]:
        if (options := built_in_section(self.conf, "clock")) is None:
            return {}
        return in_use(
            {
                Setting.CLOCK: True,
                Setting.DEADLINE: options.deadline is not None,
                Setting.OVER_SELECTION: options.over_selection > 1,
                Setting.ABSENCES: bool(options.away_share),
            }
        )

    def prepare(self, plan: RunPlan, is_new: bool) -> None:
        super().prepare(plan, is_new)
        if issubclass(plan.server_class, AsynchronousServer):
            self._prepare_asynchronous(plan.server_class)
        if (options := built_in_section(self.conf, "clock")) is not None:
            name = options.speeds.lower()
            options.speeds = name if name in GENERATED else escaped(str(Path(options.speeds).expanduser().absolute()))
        self._fleet = self._make_fleet() if is_new else None

    def outline(self) -> str:
        speeds = (self._fleet or self._make_fleet()).options.speeds
        return f"Time is simulated (clock.speeds={speeds}), and logged as clock/seconds"

    def start(self) -> Schedule | None:
        self._fleet = fleet = self._fleet or self._make_fleet()
        context = self.driver.federation
        if fleet.digest and context.schedule_state.setdefault("trace", fleet.digest) != fleet.digest:
            raise DataError(f"{fleet.options.speeds} is not the trace that the run was started on. Restore it.")
        logger.info("%s.", self.outline())
        self._clock, self._is_running = Clock(context, fleet), True
        return AsynchronousRounds(self._clock) if isinstance(self.driver.server, AsynchronousServer) else None

    def candidates(self, clients: Sequence[ClientHandle], count: int) -> tuple[Sequence[ClientHandle], int]:
        return self._clock.candidates(clients), self._clock.to_start(count)

    def is_present(self, cid: str) -> bool:
        return self._clock.is_present(cid)

    def deliveries(self, cohort: Cohort, cids: Sequence[str]) -> Iterator[SummedChunk[Aggregate]]:
        return self._clock.race(cohort, cids)

    def after_round(self) -> None:
        self.driver.figures["clock/seconds"] = self._clock.now
        if self._clock.is_selective:
            self.driver.figures["clock/late"] = self.driver.cohort.late if self.driver.cohort else 0

    def after_question(self, costs: Mapping[str, tuple[int, int, float]]) -> None:
        if self._is_running:
            self._clock.poll(costs)

    def _make_fleet(self) -> Fleet:
        fleet = make_fleet(self.plan)
        # Only now is it known whether a trace has any.
        absences = in_use({Setting.ABSENCES: fleet.has_absences})
        refuse(Combination({**self.plan.combination.traits, **absences}).conflicts())
        return fleet

    def _prepare_asynchronous(self, cls: type[AsynchronousServer]) -> None:
        conf, cohort, rule = self.conf, self.plan.cohort, Rule.of(self.conf)
        size = min(cls.buffer_size(conf), cohort)
        if rule.holds_updates and (smallest := cohort % size or size) < max(2, rule.fewest(smallest)):
            raise ConfigError(
                f"{rule.strategy} compares updates, and an asynchronous step here may have only {smallest}. "
                "Use fedbuff, or a synchronous algorithm."
            )
        if conf.execution.batched is True:
            logger.warning("execution.batched is on, but clients that start from different models cannot be stacked.")
        conf.execution.batched = False
        concurrency = min(cls.concurrency(conf), len(self.plan.data.train.users))
        section = f" ({conf.algorithm}.concurrency)" if "concurrency" in conf.get(conf.algorithm, ()) else ""
        check_fits(concurrency * ID_BYTES, f"{concurrency:,} clients at once", f"Lower the concurrency{section}.")
        logger.info("%d clients train at once%s, and a round is %d arrivals.", concurrency, section, cohort)
