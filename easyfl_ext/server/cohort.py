"""Has a round's cohort train, and gathers its replies. Clients that cannot train, drop out or fail are left out."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.upload import payload_bytes
from easyfl_ext.datasets.finite import first_non_finite
from easyfl_ext.errors import DataError, TrainingError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Reply
from easyfl_ext.seeding import derive_seed, seeded
from easyfl_ext.server.aggregation import Aggregate, Rule
from easyfl_ext.server.context import RunContext
from easyfl_ext.server.handles import ClientHandle
from easyfl_ext.transforms import Transform
from easyfl_ext.transport.base import Sum, SummedChunk, Summing, add_to_sum
from easyfl_ext.version import predates
from easyfl_ext.weights import Weights, all_finite, load_weights, named_tensors

logger = logging.getLogger(__name__)


class RoundHooks:
    """Where a feature meets a round, in the round's order. Each hook leaves the round as it is by default."""

    #: Whether the feature draws the cohort in secret, in `around_training`. No hook, and no error, then tells of it.
    hides_cohort = False
    #: Whether the uploads wait, as whole models, for `before_sum`.
    wants_uploads = False

    def candidates(self, clients: Sequence[ClientHandle], count: int) -> tuple[Sequence[ClientHandle], int]:
        """Whom the server's `selection` chooses from, and how many."""
        return clients, count

    def around_training(self) -> AbstractContextManager[None]:
        """It holds the server's `distribution_to_train`."""
        return nullcontext()

    def is_present(self, cid: str) -> bool:
        return True

    def deliveries(self, cohort: "Cohort", cids: Sequence[str]) -> Iterator[SummedChunk[Aggregate]] | None:
        """The clients' replies, where the feature decides which of them count."""
        return None

    def on_arrival(self) -> Sequence[Transform]:
        """What each update goes through last, before it joins the sum."""
        return ()

    def before_sum(self, cohort: "Cohort") -> None:
        """Change or `drop` the cohort's `waiting` uploads."""

    def after_sum(self, cohort: "Cohort") -> None:
        """Look at the sum, or `release` something in its place."""

    def after_round(self) -> None:
        """Log the feature's figures, before the server's `post_train`."""

    def after_last_round(self) -> None:
        """The round that has just ended is the last, and has yet to be logged."""

    def after_question(self, costs: Mapping[str, tuple[int, int, float]]) -> None:
        """Clients have answered, before a round's training. Each has its bytes down, its bytes up and its batches."""

    def tag_for_clients(self, tag: str) -> str:
        """The tag under which a figure that clients track is logged."""
        return tag


class Cohort:
    """A round's accepted replies: their aggregate, and by client their sizes, weights and, if asked for, models."""

    def __init__(
        self,
        federation: RunContext,
        download: ReceivedModel,
        conf: DictConfig,
        features: Sequence[RoundHooks],
        decompress: Callable[[nn.Module], nn.Module | None] | None = None,
        keeps_models: bool = False,
    ) -> None:
        """`decompress` is the server's hook, if it has one. With `keeps_models` the uploads are listed, not summed."""
        self._federation, self.download, self._conf = federation, download, conf.server
        self._dropout_rate = self._conf.dropout_rate
        self._round, self._decompress, self._keeps_models = download.instruction.round_id, decompress, keeps_models
        self.download_of: Callable[[str], ReceivedModel] = lambda cid: download
        #: The weights that were sent out, from which the updates are measured.
        self.start, self.layout = download.weights, download.layout
        self._features, arriving = features, [step for feature in features for step in feature.on_arrival()]
        self.aggregate = Aggregate(download.layout, Rule.of(conf, arriving), federation.server_device)
        self.sizes: dict[str, int] = {}
        self.weights: dict[str, float] = {}
        self.models: dict[str, nn.Module] = {}
        #: What came with each of `models`, by the model's id.
        self.replies: dict[int, Reply] = {}
        self.tracked = Metrics()
        self.tracked_by: dict[str, Metrics] = {}
        #: What each client has downloaded.
        self.bytes_to: dict[str, int] = {}
        self.bytes_up = 0
        #: The replies that came in time, and those that did not.
        self.answered = self.late = 0
        #: By client, the uploads that a feature wants to see before they are summed.
        self.waiting: dict[str, tuple[Reply, nn.Module]] = {}
        #: Whether a feature has put its release in the place of what was gathered, and whether the rule has run.
        self.is_released = self.is_combined = False
        self._failures: list[str] = []

    def train(self, selected: Sequence[str], download_of: Callable[[str], ReceivedModel] | None = None) -> None:
        """`download_of` gives a client's download, where not all get the same. Equal ones must be one object."""
        self.download_of = download_of or self.download_of
        cids = self.admit(selected)
        offers = (feature.deliveries(self, cids) for feature in self._features)
        for delivery in next(filter(None, offers), None) or self.deliveries(cids, self.aggregate.rule):
            self.aggregate.merge(delivery.total)
            for reply in delivery.replies:
                self._judge(reply, delivery.models.get(reply.cid))
        for feature in self._features:
            feature.before_sum(self)
        for cid in list(self.waiting):
            self._add(*self.waiting.pop(cid))
        if not self.sizes:
            self.explain_emptiness()

    def admit(self, selected: Sequence[str]) -> list[str]:
        """Those of the clients that take part. Their downloads are counted."""
        cids = [cid for cid in selected if self._is_present(cid) and self._can_train(cid)]
        for download, members in self._by_download(cids).items():
            self._federation.leave_out_decoders(download, members)
            broadcast = payload_bytes(download.instruction.broadcast)
            for cid in members:
                model = download.for_client(cid).model_bytes
                self.bytes_to[cid] = model + broadcast + self._federation.shifts.deliver([cid])
        return cids

    def deliveries(self, cids: Sequence[str], summing: Summing[Sum]) -> Iterator[SummedChunk[Sum]]:
        for download, members in self._by_download(cids).items():
            yield from self._federation.transport.train(download, members, summing, self._conf.rounds - self._round)

    @property
    def bytes_down(self) -> int:
        return sum(self.bytes_to.values())

    def receive(self, reply: Reply) -> None:
        """Take in a reply that has come by itself."""
        add_to_sum(self.aggregate, reply, self.download.instruction)
        self._judge(reply, None)

    def explain_emptiness(self) -> None:
        """Of a round without an update: a warning if no reply came, and an error if all were of no use."""
        if not self.answered:
            cause = " Its clients all missed the deadline." if self.bytes_to else ""
            logger.warning("Round %d has no usable client.%s", self._round, cause)
        # The end of the run would tell of a secret cohort, and those that were late may be sound.
        elif not (self.late or any(feature.hides_cohort for feature in self._features)):
            raise TrainingError(self._why_none_counts(self.answered))

    def drop(self, cid: str) -> None:
        """Leave out a waiting upload that is no longer finite."""
        del self.waiting[cid], self.sizes[cid], self.weights[cid]
        self._note_not_finite(cid)

    def release(self, update: Weights, tracked: Metrics) -> None:
        """Put these in the place of everything that was gathered."""
        self.is_released = True
        self.aggregate = Aggregate(self.layout, Rule(), self._federation.server_device)
        self.aggregate.add(Reply("", update=update, buffer_weight=1.0))
        self.sizes, self.weights, self.tracked_by, self.tracked = {}, {}, {}, tracked

    def _by_download(self, cids: Sequence[str]) -> dict[ReceivedModel, list[str]]:
        groups: dict[ReceivedModel, list[str]] = {}
        for cid in cids:
            groups.setdefault(self.download_of(cid), []).append(cid)
        return groups

    def _is_present(self, cid: str) -> bool:
        rate = self._dropout_rate
        if not all(feature.is_present(cid) for feature in self._features):
            return False
        return not rate or derive_seed(self._federation.seed, self._round, cid, "dropout") / 2**63 >= rate

    def _can_train(self, cid: str) -> bool:
        size, conf = self._federation.transport.size(cid, "train"), self.download.instruction.conf
        if size == 0:
            reason = "has no training samples"
        elif conf["drop_last"] and size < conf["batch_size"]:
            reason = f"has fewer samples ({size}) than a batch, and client.drop_last is on"
        elif size == 1 and self.download.has_batch_norm:
            reason = "has one sample, which BatchNorm cannot train on"
        else:
            return True
        self._federation.warn_once(f"Client '{cid}' {reason}. It is skipped and has no weight.")
        return False

    def _judge(self, reply: Reply, model: nn.Module | None) -> None:
        """Accept a client's upload and its new state together, or drop both."""
        self.answered += 1
        if reply.status == "failed":
            logger.warning("Skipped: %s", reply.error)
            self._failures.append(reply.error)
        elif reply.status == "not_finite" or (self.download.instruction.wants_weights and not self._take(reply, model)):
            self._note_not_finite(reply.cid)
        elif self.download.by_client and reply.group != reply.cid:
            raise TrainingError("A client that gets its own model is a group by itself, so it cannot join_group.")
        else:
            self._federation.transport.commit(reply.cid)
            self.sizes[reply.cid], self.weights[reply.cid] = reply.size, reply.weight
            self.tracked.merge(reply.tracked)
            self.tracked_by[reply.cid] = reply.tracked
            self.bytes_up += reply.bytes
            for warning in reply.warnings:
                self._federation.warn_once(warning)

    def _take(self, reply: Reply, model: nn.Module | None) -> bool:
        """Take in a whole model, unless it is not finite."""
        download, device = self.download, self._federation.server_device
        if model is None:
            model = download.copier.copy(device)
            load_weights(model, reply.weights)
            reply.weights = {}
        elif device != "cpu":
            model.to(device)
        if self._decompress is not None:
            with seeded(self._federation.seed, self._round, reply.cid, "decompression"):
                restored = self._decompress(model)
            model = model if restored is None else restored
        constants = download.weights.keys() - set(download.layout.sent)
        tensors = [value for name, value in named_tensors(model).items() if name not in constants]
        if not all_finite(tensor.detach() for tensor in tensors if not tensor.is_quantized):
            return False
        if any(feature.wants_uploads for feature in self._features):
            self.waiting[reply.cid] = reply, model
        else:
            self._add(reply, model)
        return True

    def _add(self, reply: Reply, model: nn.Module) -> None:
        if self._keeps_models:
            self.models[reply.cid], self.replies[id(model)] = model, reply
        else:
            reply.update = self.download.layout.update(model, self.start)
        self.aggregate.add(reply)

    def _note_not_finite(self, cid: str) -> None:
        federation = self._federation
        data = federation.transport.training_data()
        found = data is not None and first_non_finite(data.samples(cid), federation.objective.tasks_with_gaps)
        # Data that is too large to check beforehand would else keep the client out of every round.
        if found and self._conf.on_client_error == "raise" and not predates(3):
            raise DataError(
                f"Client '{cid}' has {found}, and its weights are not finite. Fill in or remove such samples."
            )
        logger.warning(
            "Client '%s' returned NaN or infinity in round %d. Its upload and its new state are dropped.%s",
            *(cid, self._round, f" Its data holds {found}." if found else ""),
        )

    def _why_none_counts(self, asked: int) -> str:
        if len(self._failures) == asked:
            return f"Every client of round {self._round} failed. The first: {self._failures[0]}"
        return (
            f"No client of round {self._round} returned finite weights: training has diverged. "
            "Try a lower learning rate (client.optimizer.lr), or client.clip_grad."
        )
