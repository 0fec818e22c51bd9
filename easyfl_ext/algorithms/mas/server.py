"""The MAS server: merge, measure, group and split, in one run."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig
from torch import Tensor, nn

from easyfl_ext.algorithms.mas.affinity import transference_tag
from easyfl_ext.algorithms.mas.budget import encoder_share, estimated_time
from easyfl_ext.algorithms.mas.client import require_multi_task
from easyfl_ext.algorithms.mas.grouping import check_splits, group_tasks, worthwhile_splits
from easyfl_ext.algorithms.mas.groups import GroupedModel
from easyfl_ext.algorithms.mas.updates import UPDATES, figure_tags, summarise
from easyfl_ext.config import option
from easyfl_ext.errors import ConfigError, TrainingError, suggest
from easyfl_ext.needs import Need
from easyfl_ext.privacy import predates, privacy_unit
from easyfl_ext.server import BaseServer
from easyfl_ext.tasks import TASK_LETTERS, decoder_keys, task_names
from easyfl_ext.tracking import table
from easyfl_ext.training import model_call
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
MERGED_SHARE, AFFINITY_ROUNDS = 0.3, 10
#: An estimate of time looks at the sizes of this many clients at most.
SIZED_CLIENTS = 1000
#: If no update has arrived, as when a round's clients all drop out, the split waits for up to this many rounds.
MOST_WAITS = 3
#: The affinity of more tasks is too wide to print.
MOST_SHOWN = 20
#: What the affinity is under each measure.
MEANINGS = {
    "lookahead": "how much a step on the source lowers the target's loss",
    "cosine": "the cosine between the two tasks' gradients",
    UPDATES: "the cosine between the two tasks' updates",
}
NO_PAIRS = "No client has two tasks on one batch, so no transference is known. Set mas.measure=updates."


@dataclass
class MASOptions:
    splits: int | None = option(2, at_least=1, aliases={"auto": None})
    time_budget: float = option(2.0, at_least=1)
    encoder_share: float | None = option(None, at_least=0, at_most=1)
    min_gain: float = option(0.05, at_least=0, at_most=1)
    measure: str = option("lookahead", choices=tuple(MEANINGS))
    merge_rounds: int | None = option(None, at_least=0)
    affinity_rounds: int | None = option(None, at_least=0)
    groups: Any = None


class MASServer(BaseServer):
    varied_keys = ("lookahead",)
    on_device = self_contained = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By tag: the sum of the clients' mean transference, and the number of clients in it.
        self.measured: dict[str, tuple[float, float]] = {}
        # Until the split: by task, the sum of the clients' updates, and the variance of the noise in each number.
        self.task_updates: dict[str, Tensor] = {}
        self.update_noise = 0.0

    @classmethod
    def needs(cls, conf: DictConfig) -> set[Need]:
        splits = len(conf.mas.groups) if isinstance(conf.mas.groups, ListConfig) else conf.mas.splits
        by_updates, chooses = conf.mas.measure == UPDATES, splits != 1 and not conf.mas.groups
        needs = {
            Need.SPLIT_MODEL: splits != 1,
            Need.CLIENT_SIZES: chooses and splits is None and not by_updates,
            Need.TASK_FIGURES: chooses and not by_updates,
            Need.FULL_WIDTH: by_updates,
        }
        return {need for need, is_needed in needs.items() if is_needed}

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
        if mas.affinity_rounds is None:
            # One round's updates do, unless its clients may not have every task between them.
            is_once = mas.measure == UPDATES and not conf.data.tasks_per_client
            mas.affinity_rounds = 1 if is_once else AFFINITY_ROUNDS
        mas.affinity_rounds = min(mas.merge_rounds, mas.affinity_rounds)
        if mas.groups:
            mas.groups = _read_groups(mas.groups, tasks)
            mas.splits = len(mas.groups)
        else:
            check_splits(len(tasks), mas.splits or len(tasks), mas.measure == UPDATES)
            if mas.splits != 1 and (conf.client.lookahead == "n" or not mas.affinity_rounds):
                raise ConfigError(
                    "MAS cannot choose groups without measuring. Set client.lookahead=y, with mas.merge_rounds and "
                    "mas.affinity_rounds above 0; or name the groups in mas.groups; or set mas.splits=1."
                )
            if mas.splits != 1 and mas.measure != UPDATES and conf.data.tasks_per_client == 1:
                raise ConfigError(NO_PAIRS)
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
                [f"{place} {source}", *("?" if score is None else f"{score:.3f}" for score in row.values())]
                for place, (source, row) in enumerate(affinity.items(), 1)
            ]
            header = ["source \\ target", *(str(place) for place in range(1, len(rows) + 1))]
            meaning = MEANINGS[summary.get("measure", "lookahead")]
            meaning += ". ? is unknown" * any("?" in row for row in rows)
            shown = table(header, rows) if len(rows) <= MOST_SHOWN else "It is in summary.json."
            parts.append(f"Affinity: {meaning}\n{shown}")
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
        client = self._run_context.client_class
        if self.conf.mas.measure == UPDATES and not getattr(client, "measures_updates", False):
            raise ConfigError(
                f"{client.__name__} cannot measure the tasks' updates. Derive it from MASClient, or unset mas.measure."
            )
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
        return conf if self._measures(conf["round_id"]) else {**conf, "lookahead": "n"}

    def figures_acted_on(self) -> Sequence[str]:
        """A task's effect on itself plays no part in the grouping, so it takes none of a private run's budget."""
        tasks = _tasks(self.conf) if self._measures(self._current_round) else []
        if self.conf.mas.measure == UPDATES:
            return [*super().figures_acted_on(), *(tag for task in tasks for tag in figure_tags(task))]
        return [*super().figures_acted_on(), *itertools.starmap(transference_tag, itertools.permutations(tasks, 2))]

    def post_train(self) -> None:
        super().post_train()
        mas, done = self.conf.mas, self._current_round + 1
        by_updates, measures = mas.measure == UPDATES, self._measures(self._current_round)
        if measures:
            self._take_updates() if by_updates else self._take_transference()
            if not self._measures(done) and "affinity" in self.summary:
                self.track_heat_map("affinity", self.summary["affinity"])
        if done >= mas.merge_rounds and not self._measures(done):
            self.task_updates = {}
            if "groups" not in self.summary:
                self._split()

    def _measures(self, round_id: int) -> bool:
        """Transference is measured in the first merged rounds, and updates in the last."""
        mas = self.conf.mas
        # A budget that allows no split has no time for measuring either.
        if self.conf.client.lookahead != "y" or self.summary.get("splits") == 1:
            return False
        if mas.measure != UPDATES:
            return round_id < mas.affinity_rounds
        waits = MOST_WAITS * (not mas.groups and self.summary.keys().isdisjoint({"affinity", "groups"}))
        return mas.merge_rounds - mas.affinity_rounds <= round_id < mas.merge_rounds + waits

    def _splits(self) -> int:
        if self.conf.mas.splits is None and "splits" not in self.summary:
            self._fit_budget()
        return self.conf.mas.splits or self.summary["splits"]

    def _fit_budget(self) -> None:
        """Take as many groups as the budget allows. Only updates can tell, later, that fewer would do as well."""
        mas, tasks = self.conf.mas, len(_tasks(self.conf))
        sized = () if mas.measure == UPDATES else self._clients[:SIZED_CLIENTS]
        sizes = [self._federation.transport.size(client.cid, "train") for client in sized]
        times = {1: 1.0} | {splits: estimated_time(self.conf, splits, tasks, sizes) for splits in range(2, tasks + 1)}
        splits = max(splits for splits, time in times.items() if time <= mas.time_budget)
        self.summary |= {"splits": splits, "estimated_time": times[splits]}
        logger.info(
            "mas.splits=auto allows %d, the most within mas.time_budget=%g. With mas.encoder_share=%g, the time over "
            "all-in-one's is estimated as: %s.",
            *(splits, mas.time_budget, mas.encoder_share),
            ", ".join(f"{time:.2f} for {count}" for count, time in times.items() if count <= splits + 1),
        )

    def _drop_needless_splits(self) -> None:
        summary, min_gain = self.summary, self.conf.mas.min_gain
        splits, scores = worthwhile_splits(summary["affinity"], summary["update_norms"], summary["splits"], min_gain)
        summary |= {"splits": splits, "estimated_time": estimated_time(self.conf, splits, len(_tasks(self.conf)), ())}
        logger.info(
            "mas.splits=auto takes %d with mas.min_gain=%g. The tasks' mean score is %s.",
            *(splits, min_gain, ", ".join(f"{score:.3f} for {count}" for count, score in enumerate(scores, 1))),
        )

    def _take_updates(self) -> None:
        tasks = _tasks(self.conf)
        if privacy_unit(self.conf):
            sums, options = self.client_sums(), self.conf.privacy
            arrived = {task: torch.tensor([sums[tag][0] for tag in figure_tags(task)]) for task in tasks}
            noise = options.figure_clip_norm * self.summary["privacy"]["noise_multiplier"]
            self.update_noise += noise**2 / options.figure_share
            # Each would be a curve of one point.
            for tag in itertools.chain(*map(figure_tags, tasks)):
                del vars(self)["round_metrics"][tag]
                self._uploads().tracked.discard(tag)
        else:
            arrived = self._uploads().aggregate.extras.get(UPDATES, {})
        for task in filter(arrived.__contains__, tasks):
            self.task_updates[task] = arrived[task].cpu() + self.task_updates.get(task, 0)
        if self.task_updates:
            self.summary |= {"measure": UPDATES, **summarise(self.task_updates, tasks, self.update_noise)}

    def _take_transference(self) -> None:
        tasks = _tasks(self.conf)
        for tag, (total, clients) in self.client_sums().items():
            if tag.startswith("transference/"):
                old_total, old_clients = self.measured.get(tag, (0.0, 0.0))
                self.measured[tag] = (old_total + total, old_clients + clients)
        if self.measured:
            means = {tag: total / clients for tag, (total, clients) in self.measured.items()}
            self.summary["measure"] = self.conf.mas.measure
            # A run that an earlier release began goes on as it did.
            unknown = 0.0 if predates(3) else None
            self.summary["affinity"] = {
                source: {target: means.get(transference_tag(source, target), unknown) for target in tasks}
                for source in tasks
            }

    def _split(self) -> None:
        mas = self.conf.mas
        if mas.groups:
            groups = [list(group) for group in mas.groups]
        elif self._splits() == 1:
            groups = [_tasks(self.conf)]
        elif "affinity" in self.summary:
            groups = self._choose_groups()
        else:
            raise TrainingError(
                "No client's measurement has arrived, so MAS cannot group. Raise mas.affinity_rounds, give a turn that "
                "measures more time, or name the groups in mas.groups."
            )
        self.summary["groups"] = groups
        if len(groups) > 1:
            logger.info("Split into %s", " | ".join(", ".join(group) for group in groups))
            self.set_model(GroupedModel(self._model, groups))

    def _choose_groups(self) -> list[list[str]]:
        affinity, norms = self.summary["affinity"], self.summary.get("update_norms")
        if norms is None and all(affinity[one][other] is None for one, other in itertools.permutations(affinity, 2)):
            raise TrainingError(NO_PAIRS)
        if norms and self.conf.mas.splits is None:
            self._drop_needless_splits()
        return group_tasks(affinity, self._splits(), norms)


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
