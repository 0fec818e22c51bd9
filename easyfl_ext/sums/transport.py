"""A transport that gives the server one sum over all clients, and how a simulation does the same without masks."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.errors import TrainingError
from easyfl_ext.messages import Reply
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.site_part import min_count
from easyfl_ext.sums import lone, terms
from easyfl_ext.sums.figures import told_figures
from easyfl_ext.sums.fixed_point import Terms, Vector, size_of
from easyfl_ext.sums.holders import Holders
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.transport.base import Sum, SummedChunk, Summing, Transport
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.transport.single_uploads import SingleUploads
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, load_weights, moved


class Summed(Transport):
    _plan: RunPlan

    @abstractmethod
    def add_up(self, download: ReceivedModel, repeats: float) -> tuple[Vector, Holders, list[Reply]]:
        """The sum of all clients' terms, and what each may tell beside them: its size and its warnings."""

    def check(self, reply: Reply, download: ReceivedModel) -> None:
        """Raise if the sum is of no use."""

    def train(
        self, download: ReceivedModel, cids: Sequence[str], summing: Summing[Sum], repeats: float
    ) -> Iterator[SummedChunk[Sum]]:
        self._require_all(cids, self.clients("train"))
        total, holders, replies = self.add_up(download, repeats)
        if names := [str(slot.path[1]) for slot in holders.lone if slot.path[0] == terms.UPDATE]:
            self._plan.objective.warn_once(
                f"One client alone trains '{names[0]}'{' and more' * (len(names) > 1)}. That stays with the client, "
                "and the global model lacks what it has learnt."
            )
        if any(slot.path[0] == "extras" for slot in holders.lone):
            self._plan.objective.warn_once("An extra that one client alone sends stays with that client.")
        starts = zip(download.layout.sent, (start for part in download.starts for start in part), strict=True)
        zeros = {name: torch.zeros((), dtype=start.dtype).expand(start.shape) for name, start in starts}
        self.check(mean := terms.training_reply(total, holders, zeros), download)
        del total
        sent = size_of(holders.summed)
        for reply in replies:
            reply.weight, reply.bytes = float(reply.size), sent
        replies[0].tracked, chunk = mean.tracked, SummedChunk(replies, summing.start(download.layout))
        chunk.total.add(mean)
        yield chunk

    def test(self, download: ReceivedModel, cids: Sequence[str], repeats: float) -> Iterator[Reply]:
        split = download.instruction.split
        self._require_all(cids, [cid for cid in self.clients(split) if self.size(cid, split)])
        total, holders, replies = self.add_up(download, repeats)
        for summed in terms.test_replies(total, holders, self._plan.objective):
            summed.warnings = [warning for reply in replies for warning in reply.warnings]
            self.check(summed, download)
            yield summed

    def _require_all(self, cids: Sequence[str], everyone: Sequence[str]) -> None:
        if left_out := sorted(set(everyone) - set(cids)):
            raise TrainingError(
                f"The server leaves out client '{left_out[0]}', and a masked sum is over all. Ask every client, or "
                "set server.secure_aggregation=false, with site.shares_updates at each real site."
            )


class SummedSimulation(Summed, Simulation):
    """Masks cancel exactly, so without them the sums have the same bits."""

    def __init__(self, plan: RunPlan, runtime: ClientRuntime, batch: Batch | None, warn: Callable[[str], None]) -> None:
        super().__init__(runtime, batch, warn)
        self._plan, self._offsets = plan, dict[str, Weights]()

    def add_up(self, download: ReceivedModel, repeats: float) -> tuple[Vector, Holders, list[Reply]]:
        is_training, cids = download.instruction.action == "train", self.clients("train")
        offsets = {cid: self._offsets_for(download, cid) for cid in cids}
        parties = [[cid for cid in cids if not offsets[cid]], *([cid] for cid in cids if offsets[cid])]
        found: dict[str, tuple[Reply, Terms]] = {}
        for members in filter(None, parties):
            own = offsets[members[0]]
            turns = self._trained if is_training else self._tested
            found |= {reply.cid: (reply, part) for reply, part in turns(_with(download, own), members, repeats)}
        replies, parts = zip(*(found.get(cid, (Reply(cid), {})) for cid in cids), strict=True)
        holders = Holders.of([[slot.text for slot in part] for part in parts])
        total = Vector(holders.summed)
        for cid, part in zip(cids, parts, strict=True):
            total.merge(Vector.of(holders.summed, part, len(cids)))
            if is_training:
                self._offsets[cid] = lone.next_offsets(offsets[cid], part, holders)
        return total, holders, [Reply(own.cid, size=own.size, warnings=own.warnings) for own in replies]

    def client_model(self, download: ReceivedModel, cid: str) -> nn.Module:
        return super().client_model(_with(download, self._offsets_for(download, cid)), cid)

    def remember(self, rounds: int) -> Tree:
        return {"offsets": self._offsets}

    def recall(self, memory: Tree) -> None:
        self._offsets = memory.get("offsets", {})

    def _offsets_for(self, download: ReceivedModel, cid: str) -> Weights:
        plan, kept = self._plan, self._offsets.get(cid, {})
        return lone.in_present_shape(kept, download.instruction, plan.model, plan.server_class.restore_architecture)

    def _trained(self, download: ReceivedModel, cids: Sequence[str], repeats: float) -> Iterator[tuple[Reply, Terms]]:
        for chunk in Simulation.train(self, download, cids, SingleUploads(), repeats):
            for reply in map(chunk.total.restore, chunk.replies):
                terms.require_done(reply)
                yield reply, terms.of_training(reply, download.layout)

    def _tested(self, download: ReceivedModel, cids: Sequence[str], repeats: float) -> Iterator[tuple[Reply, Terms]]:
        plan, split = self._plan, download.instruction.split
        holders = set(self.clients(split))
        asked = [cid for cid in cids if cid in holders and self.size(cid, split)]
        for reply in Simulation.test(self, download, asked, repeats):
            rows = self.size(reply.cid, split)
            reply.measured = told_figures(reply.measured, plan.objective, plan.spec, rows, min_count(plan.conf))
            yield reply, terms.of_test(reply, rows, plan.objective, plan.spec)


def _with(download: ReceivedModel, offsets: Weights) -> ReceivedModel:
    if not offsets:
        return download
    load_weights(model := download.copier.copy(), moved(download.weights, offsets))
    return ReceivedModel(download.instruction, model, download.device)
