"""The MAS server: merge, measure, group and split, in one run."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, ListConfig
from torch import nn

from easyfl_ext.algorithms.mas.affinity import MEASURES, transference_tag
from easyfl_ext.algorithms.mas.budget import encoder_share, estimated_time
from easyfl_ext.algorithms.mas.client import require_multi_task
from easyfl_ext.algorithms.mas.grouping import check_splits, group_tasks
from easyfl_ext.algorithms.mas.groups import GroupedModel
from easyfl_ext.config import option
from easyfl_ext.errors import ConfigError, TrainingError, suggest
from easyfl_ext.needs import Need
from easyfl_ext.server import BaseServer
from easyfl_ext.tasks import TASK_LETTERS, decoder_keys, task_names
from easyfl_ext.tracking import table
from easyfl_ext.training import model_call
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
MERGED_SHARE, AFFINITY_ROUNDS = 0.3, 10
#: An estimate of time looks at the sizes of this many clients at most.
SIZED_CLIENTS = 1000


@dataclass
class MASOptions:
    splits: int | None = option(2, at_least=1, aliases={"auto": None})
    time_budget: float = option(2.0, at_least=1)
    encoder_share: float | None = option(None, at_least=0, at_most=1)
    measure: str = option("lookahead", choices=tuple(MEASURES))
    merge_rounds: int | None = option(None, at_least=0)
    affinity_rounds: int | None = option(None, at_least=0)
    groups: Any = None


class MASServer(BaseServer):
    on_device = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By tag: the sum of the clients' mean transference, and the number of clients in it.
        self.measured: dict[str, tuple[float, float]] = {}

    @classmethod
    def needs(cls, conf: DictConfig) -> set[Need]:
        splits = len(conf.mas.groups) if isinstance(conf.mas.groups, ListConfig) else conf.mas.splits
        return {*[Need.SPLIT_MODEL] * (splits != 1), *[Need.CLIENT_SIZES] * (splits is None and not conf.mas.groups)}

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        """Also writes the phases' lengths into the config, so that extending a run does not move them."""
        super().check_setup(model, conf)
        require_multi_task(model)
        mas, tasks = conf.mas, _tasks(conf)
        if missing := [task for task in tasks if task not in decoder_keys(model)]:
            raise ConfigError(f"The model's decoders must be named after the tasks, and there is none for {missing}.")
        if mas.merge_rounds is None:
            mas.merge_rounds = math.ceil(round(MERGED_SHARE * conf.server.rounds, 9))
        mas.affinity_rounds = min(
            mas.merge_rounds, AFFINITY_ROUNDS if mas.affinity_rounds is None else mas.affinity_rounds
        )
        if mas.groups:
            mas.groups = _read_groups(mas.groups, tasks)
            mas.splits = len(mas.groups)
        else:
            check_splits(len(tasks), mas.splits or len(tasks))
            if mas.splits != 1 and (conf.client.lookahead == "n" or not mas.affinity_rounds):
                raise ConfigError(
                    "MAS cannot choose groups without measuring. Set client.lookahead=y, with mas.merge_rounds and "
                    "mas.affinity_rounds above 0; or name the groups in mas.groups; or set mas.splits=1."
                )
        if mas.splits != 1 and mas.merge_rounds > conf.server.rounds:
            raise ConfigError(
                f"mas.merge_rounds ({mas.merge_rounds}) is above server.rounds ({conf.server.rounds}). Lower it."
            )

    @classmethod
    def check_batch(cls, model: nn.Module, x: Any, conf: DictConfig) -> None:
        """A `forward` that names its decoders one by one would fail only at the split, hours later."""
        super().check_batch(model, x, conf)
        call, mas = model_call(), conf.mas
        if mas.splits is None and mas.encoder_share is None:
            mas.encoder_share = 1.0 if call.target_name else encoder_share(model, lambda: call(model.eval(), x))
        if mas.splits != 1 and not call.target_name:
            try:
                call(GroupedModel(model, [_tasks(conf)[:1]]).eval(), x)
            except (LookupError, AttributeError) as error:
                raise ConfigError(
                    f"After the split a model has only some of its decoders, and this one then fails ({error!r}). "
                    "Let its forward loop over self.decoders.items()."
                ) from None

    @classmethod
    def restore_architecture(cls, model: nn.Module, summary: Mapping[str, Any]) -> nn.Module:
        model = super().restore_architecture(model, summary)
        return GroupedModel(model, summary["groups"]) if len(summary.get("groups", ())) > 1 else model

    @classmethod
    def standalone_parts(cls, model: nn.Module, summary: Mapping[str, Any]) -> dict[str, nn.Module]:
        groups = model.groups if isinstance(model, GroupedModel) else ()
        return super().standalone_parts(model, summary) | {f"group-{at}": own for at, own in enumerate(groups, 1)}

    @classmethod
    def describe(cls, summary: Mapping[str, Any]) -> str:
        parts = [text] if (text := super().describe(summary)) else []
        if affinity := summary.get("affinity"):
            rows = [
                [f"{place} {source}", *(f"{score:.3f}" for score in row.values())]
                for place, (source, row) in enumerate(affinity.items(), 1)
            ]
            header = ["source \\ target", *(str(place) for place in range(1, len(rows) + 1))]
            meaning = "how much a step on the source lowers the target's loss"
            if summary.get("measure") == "cosine":
                meaning = "the cosine between the two tasks' gradients"
            parts.append(f"Affinity: {meaning}\n{table(header, rows)}")
        if groups := summary.get("groups"):
            parts.append(
                "Groups\n" + "\n".join(f"  {place}: {', '.join(group)}" for place, group in enumerate(groups, 1))
            )
        before, after = summary.get("initial_metrics", {}), summary.get("metrics", {})
        tags = [tag for tag in before if tag.startswith("test/loss/")]
        if tags:
            losses = [[tag.removeprefix("test/loss/"), before[tag], after.get(tag)] for tag in tags]
            parts.append(
                table(
                    ["Test loss", "before", "after"], [*losses, ["total", before["test/loss"], after.get("test/loss")]]
                )
            )
        return "\n\n".join(parts)

    def pre_run(self) -> None:
        super().pre_run()
        if self._splits() == 1 or self.conf.mas.merge_rounds == 0:
            self._split()
            if isinstance(self._model, GroupedModel):
                self._run_context.start_parts(self._model)
        if not self._run_context.combination.allows(Need.RAW_FIGURES):
            return  # The summary goes into the model's file, and these figures would have no noise.
        figures = self.test_in_client() if self.conf.test_mode == "test_in_client" else self.test_in_server()
        self.summary["initial_metrics"] = {f"test/{tag}": value for tag, value in figures.items()}

    def client_config(self) -> Tree:
        conf = super().client_config()
        # A budget that allows no split has no time for measuring either.
        measures = conf["round_id"] < self.conf.mas.affinity_rounds and self.summary.get("splits") != 1
        return conf if measures else {**conf, "lookahead": "n"}

    def figures_acted_on(self) -> Sequence[str]:
        """A task's effect on itself plays no part in the grouping, so it takes none of a private run's budget."""
        is_measuring = self._current_round < self.conf.mas.affinity_rounds and self.conf.client.lookahead == "y"
        pairs = itertools.permutations(_tasks(self.conf), 2) if is_measuring else ()
        return [*super().figures_acted_on(), *itertools.starmap(transference_tag, pairs)]

    def post_train(self) -> None:
        super().post_train()
        mas, done = self.conf.mas, self._current_round + 1
        if done <= mas.affinity_rounds and self.conf.client.lookahead == "y":
            self._take_measurements()
            if done == mas.affinity_rounds and "affinity" in self.summary:
                self.track_heat_map("affinity", self.summary["affinity"])
        if done == mas.merge_rounds and self._splits() > 1:
            self._split()

    def _splits(self) -> int:
        if self.conf.mas.splits is None and "splits" not in self.summary:
            self._fit_budget()
        return self.conf.mas.splits or self.summary["splits"]

    def _fit_budget(self) -> None:
        """Take as many groups as the budget allows. The affinity cannot tell whether fewer would do as well."""
        mas, tasks, transport = self.conf.mas, len(_tasks(self.conf)), self._federation.transport
        sizes = [transport.size(client.cid, "train") for client in self._clients[:SIZED_CLIENTS]]
        times = {splits: estimated_time(self.conf, splits, tasks, sizes) for splits in range(1, tasks + 1)}
        splits = max(splits for splits, time in times.items() if time <= mas.time_budget)
        self.summary |= {"splits": splits, "estimated_time": times[splits]}
        logger.info(
            "mas.splits=auto takes %d, the most within mas.time_budget=%g. With mas.encoder_share=%g, the time over "
            "all-in-one's is estimated as: %s.",
            *(splits, mas.time_budget, mas.encoder_share),
            ", ".join(f"{time:.2f} for {count}" for count, time in times.items() if count <= splits + 1),
        )

    def _take_measurements(self) -> None:
        tasks = _tasks(self.conf)
        for tag, (total, clients) in self.client_sums().items():
            if tag.startswith("transference/"):
                old_total, old_clients = self.measured.get(tag, (0.0, 0.0))
                self.measured[tag] = (old_total + total, old_clients + clients)
        if self.measured:
            means = {tag: total / clients for tag, (total, clients) in self.measured.items()}
            self.summary["measure"] = self.conf.mas.measure
            # Two tasks that no client has together are taken to neither help nor harm each other.
            self.summary["affinity"] = {
                source: {target: means.get(transference_tag(source, target), 0.0) for target in tasks}
                for source in tasks
            }

    def _split(self) -> None:
        mas = self.conf.mas
        if mas.groups:
            groups = [list(group) for group in mas.groups]
        elif self._splits() == 1:
            groups = [_tasks(self.conf)]
        elif "affinity" in self.summary:
            groups = group_tasks(self.summary["affinity"], self._splits())
        else:
            raise TrainingError("No client measured any transference, so MAS cannot group. Raise mas.affinity_rounds.")
        self.summary["groups"] = groups
        if len(groups) > 1:
            logger.info("Split into %s", " | ".join(", ".join(group) for group in groups))
            self.set_model(GroupedModel(self._model, groups))


def _tasks(conf: DictConfig) -> list[str]:
    return list(conf.client.tasks) or task_names(conf.client.task_str)


def _read_groups(given: Any, tasks: list[str]) -> list[list[str]]:
    """Lists of task names, from such lists or from strings of Taskonomy letters."""

    def names(group: Any) -> list[str]:
        if not isinstance(group, ListConfig):
            is_letters = str(group) not in tasks and set(str(group)) <= TASK_LETTERS.keys()
            group = list(str(group)) if is_letters else [group]
        return [str(task) if str(task) in tasks else TASK_LETTERS.get(str(task), str(task)) for task in group]

    groups = [names(group) for group in (given if isinstance(given, ListConfig) else str(given).split(","))]
    listed = [task for group in groups for task in group]
    for task in listed:
        if task not in tasks:
            raise ConfigError(f"mas.groups names '{task}', which is not a task of this run. {suggest(task, tasks)}")
    if sorted(listed) != sorted(tasks) or not all(groups):
        raise ConfigError(f"mas.groups must hold each of {tasks} once, in groups that are not empty, not {groups}.")
    return groups
