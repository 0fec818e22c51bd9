"""The one way out of a site. What is not named here stays, and nothing passes that rests on too few rows."""

import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, replace

from omegaconf import DictConfig

from easyfl_ext.datasets.readers import text
from easyfl_ext.datasets.readers.table.shared import Statistics
from easyfl_ext.deploy.counts import RowCounts
from easyfl_ext.deploy.masked_part import MaskedPart, Summands
from easyfl_ext.deploy.protocol import Declined, Description, Greeting, Holdings, SignedKey, SiteAnswer, Waiting
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.errors import TrainingError, first_line
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, MessageError, Reply
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.sums import terms
from easyfl_ext.sums.figures import tags_by_class, told_figures
from easyfl_ext.sums.fixed_point import term
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: A step of DP-SGD may draw fewer rows than `site.min_count` with this chance, or else under at least this noise.
RARELY, LEAST_NOISE = 1e-6, 0.5
_WHERE = re.compile(r"in round \d+, stage \w+")


@dataclass
class FinishedTurn:
    """A turn as it has run at the site, before the gate."""

    instruction: Instruction
    reply: Reply
    state: str
    plan: RunPlan
    counts: RowCounts
    is_private: bool


class SiteGate:
    """`least` is the run's `site.min_count`. A table's rare values are gone before anything is computed from it."""

    def __init__(self, config: SitePolicy, least: int, is_masked: bool) -> None:
        self._options, self.least = config.options, least
        self._is_masked, self._tells_figures = is_masked, config.tells_figures(is_masked)

    # What may be asked.

    def check_data(self, counts: RowCounts, is_table: bool) -> None:
        if counts.sources("train") < self.least:
            raise self._refusal(
                "too few of the site's rows, or of its groups or the rows with one of its tasks, are left to train on",
                "Hold out fewer by data.train_test_split and data.validation_split",
            )
        if is_table and 0 < counts.groups.get("val", counts.sizes["val"]) < self.least:
            raise self._refusal(
                "the table's means would differ from those of a run without validation by too few rows",
                "Raise data.validation_split, or set it to 0",
            )

    def check_batches(self, conf: Tree, counts: RowCounts) -> None:
        """`conf` is a client's. Its loader joins a short last batch to the one before it."""
        batch, steps, size = conf["batch_size"], conf["local_steps"], counts.sizes["train"]
        if not isinstance(batch, int) or batch < self.least:
            raise self._refusal(f"client.batch_size={batch} is too small", "Raise it")
        seen = size - size % batch if conf["drop_last"] else size
        seen = min(seen, steps * batch * max(conf["virtual_batch_multiplier"], 1)) if steps else seen
        if self._is_masked and not seen:
            raise MessageError("the site would train on no row, and so be missing from the sum. Unset client.drop_last")
        if self.least > 1 and 0 < seen < size - counts.labelled["train"] + self.least:
            raise self._refusal(
                "some rows lack a target, so a turn that ends before its epoch might see too few that have it",
                "Raise client.local_steps or unset it, and unset client.drop_last",
            )

    def check_sampling(self, privacy: DictConfig, noise_multiplier: float, counts: RowCounts) -> None:
        """DP-SGD's batches have any size. To pass over the small ones would void its guarantee."""
        from scipy.stats import binom

        rows, rate = counts.labelled["train"], privacy.sample_rate
        if self.least > 1 and rows * rate < self.least:
            raise self._refusal("a step of DP-SGD would draw too few rows", "Raise privacy.sample_rate")
        if noise_multiplier < LEAST_NOISE and binom.cdf(self.least - 1, rows, rate) - binom.pmf(0, rows, rate) > RARELY:
            raise self._refusal(
                "a step of DP-SGD might draw too few rows, with too little noise to hide them",
                "Lower privacy.epsilon, or raise privacy.sample_rate",
            )

    def check_question(self, instruction: Instruction, counts: RowCounts, is_private: bool) -> None:
        if is_private and (instruction.question or instruction.split == "train"):
            raise MessageError("an answer about the training samples would have no noise")
        if not self.sizes(counts)[instruction.split]:
            raise MessageError("the site has no such samples that it may evaluate on")

    def sizes(self, counts: RowCounts) -> dict[str, int]:
        """A held-out set is told as empty if it is too small, or if the site tells no figures in such a run."""
        return {
            split: size if split == "train" or (self._tells_figures and counts.sources(split) >= self.least) else 0
            for split, size in counts.sizes.items()
        }

    def _refusal(self, problem: str, fix: str) -> MessageError:
        return MessageError(f"{problem} (site.min_count={self.least}). {fix}, or have the site lower its limit")

    # What may leave.

    def let_out(self, content: object) -> tuple[SiteAnswer, Reply | None]:
        match content:
            case None:
                return SiteAnswer(), None
            case Waiting():
                return SiteAnswer("waiting"), None
            case Declined():
                return SiteAnswer("declined", str(content)), None
            case MessageError():
                return SiteAnswer("refused", str(content)), None
            case Exception():
                return SiteAnswer("failed", self._reason(content)), None
            case MaskedPart():
                return SiteAnswer(content=content.clear, state=content.state, slots=content.slots), None
            case FinishedTurn() if not self._is_masked:
                return SiteAnswer(state=content.state), self._reply(content)
            case Description():
                return SiteAnswer(content=asdict(_without_single_texts(content))), None
            case SignedKey():
                return SiteAnswer(content=asdict(content)), None
            case Greeting() | Holdings() if self._rests_on_enough(content):
                return SiteAnswer(content=asdict(content)), None
            case Statistics() if self._rests_on_enough(content) and not self._is_masked:
                return SiteAnswer(content=asdict(content)), None
        raise TypeError(f"This {type(content).__name__} may not leave the site.")

    def summands(self, content: object) -> Summands:
        """Under masks, what may join a sum. `let_out` passes it once it is masked."""
        match content:
            case None:
                return Summands({}, {"size": 0, "warnings": []})
            case FinishedTurn(instruction=instruction, plan=plan):
                reply, rows = self._reply(content), self.sizes(content.counts)[instruction.split]
                try:
                    terms.require_done(reply)
                    if instruction.action == "train":
                        found = terms.of_training(reply, instruction.layout)
                    else:
                        found = terms.of_test(reply, rows, plan.objective, plan.spec)
                except TrainingError as error:
                    raise MessageError(str(error)) from None
                return Summands(found, {"size": reply.size, "warnings": reply.warnings})
            case Statistics() if self._rests_on_enough(content):
                found = {}
                for name, (count, mean, deviation) in ((name, astuple(own)) for name, own in content.numbers.items()):
                    sums = terms.sums_of(count, mean, count * deviation * deviation)
                    found |= term(("column", name), sums) if count else {}
                return Summands(found, asdict(replace(content, numbers={})))
        raise TypeError(f"This {type(content).__name__} may not leave the site.")

    def _rests_on_enough(self, content: Greeting | Statistics | Holdings) -> bool:
        return not any(0 < count < self.least for count in _counts_in(content))

    def _reason(self, error: Exception) -> str:
        """An error's text may quote a cell."""
        if self._options.shares_errors:
            return first_line(error)
        where = _WHERE.search(first_line(error))
        return f"{type(error).__name__}{f' {where[0]}' if where else ''}. The site's own log has the cause"

    def _reply(self, turn: FinishedTurn) -> Reply:
        own, instruction, plan = turn.reply, turn.instruction, turn.plan
        told = Reply(own.cid, own.status, update=own.update, weights=own.weights, extras=own.extras, group=own.group)
        for name in ("weight", "buffer_weight", "shares", "size", "bytes", "batches"):
            setattr(told, name, getattr(own, name))
        if own.code and not instruction.wants_weights:
            told.code, told.update = own.code, {name: own.update[name] for name in instruction.layout.buffers}
        is_noisy = turn.is_private and instruction.action == "train"
        rows = self.sizes(turn.counts)[instruction.split]
        # A training turn has no evidence by which to tell whether a class is rare.
        by_class = {f"local/{tag}" for tag in tags_by_class(plan.objective) if self.least > 1}
        sums = {
            tag: value
            for tag, value in own.tracked.sums().items()
            if (tag == "lr" if is_noisy else (rows and tag not in by_class) or not tag.startswith("local/"))
        }
        told.tracked = Metrics.of_plain({"sums": sums, "tallies": {}, "kept": {}})
        if instruction.action == "test":
            # Runs of earlier releases have no limit, but never told a row's output either.
            least = self._options.min_count
            told.measured = told_figures(own.measured, plan.objective, plan.spec, rows, least)
        for warning in own.warnings:
            plan.objective.warn_once(warning)
        told.warnings = own.warnings if self._options.shares_errors and not is_noisy else []
        return told


def _counts_in(content: Greeting | Statistics | Holdings) -> Iterator[int]:
    if isinstance(content, Holdings):
        yield from content.sizes.values()
    elif isinstance(content, Statistics):
        yield from (content.rows, *(moments.count for moments in content.numbers.values()))
    elif content.table:
        yield from (target.filled for target in content.table.targets.values())


def _without_single_texts(description: Description) -> Description:
    """The greatest length, the highest token and the first batch's width are each one text's."""
    spec = description.problem.spec
    if (facts := spec.extra.get(text.EXTRA_KEY)) is None or "pad_id" not in facts:
        return description
    extra = spec.extra | {text.EXTRA_KEY: facts | {"longest": 2, "highest_id": facts["pad_id"]}}
    return replace(description, problem=replace(description.problem, spec=replace(spec, input_shape=(2,), extra=extra)))
