"""A site's part in a masked sum."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from easyfl_ext import messages
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.deploy.masks import Masks
from easyfl_ext.deploy.protocol import ServerRequest, Terms
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, MessageError
from easyfl_ext.storage.files import to_json
from easyfl_ext.sums import fixed_point
from easyfl_ext.sums.fixed_point import OutOfRange, Vector, size_of
from easyfl_ext.sums.holders import Holders
from easyfl_ext.types import Tree

#: How many models a site tests in one round, on one set. MAS tests one before the first round too.
TESTS_A_ROUND = 4


@dataclass
class Summands:
    """What the gate lets into a sum, and what it lets go beside that in the clear."""

    terms: fixed_point.Terms
    clear: Tree

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for slot, term in sorted(self.terms.items(), key=lambda item: item[0].text):
            digest.update(f"{slot.text}{term.factor!r}".encode())
            digest.update(_bytes_of(term.values) if isinstance(term.values, Tensor) else repr(term.values).encode())
        return digest.hexdigest()


@dataclass
class MaskedPart:
    slots: list[str]
    clear: Tree
    #: Without one, the request was wrong about which slots the site holds.
    vector: Vector | None = None
    #: The digest of all that was asked, which is the same at every site.
    asked: str = ""
    state: str = ""


class Masking:
    """`folder` holds each run's key, and the record of what has been answered."""

    def __init__(self, folder: Path, site: str, identity: Identity, terms: Terms) -> None:
        self._masks, self._place = Masks(folder, site, identity, terms), terms.sites.index(site)
        self._terms, self._parties = terms.digest(), len(terms.sites)

    def turn_for(self, instruction: Instruction, state: str) -> str:
        """The name of the turn that an instruction asks for, or a refusal if the round has had its share of others.

        No data decides that. Else a server could try weights until a refusal, or the slots, told it a site's values.
        """
        # These may change when a run is resumed, and the summary may hold times.
        conf = {key: value for key, value in instruction.conf.items() if key not in ("rounds", "task_id")}
        rest = messages.encode(replace(instruction, weights={}, conf={}, summary={}))
        digest = hashlib.sha256(rest + to_json([conf, state.partition("-")[0]]).encode())
        for name, tensor in sorted(instruction.weights.items()):
            digest.update(name.encode())
            digest.update(_bytes_of(tensor))
        kind = "training" if instruction.action == "train" else f"test {instruction.split} {instruction.personal}"
        for place in range(1 if instruction.action == "train" else TESTS_A_ROUND):
            turn = f"{instruction.round_id} {kind} {place}"
            if self._masks.answered.first(turn, digest.hexdigest()) == digest.hexdigest():
                return turn
        raise MessageError(
            "the site has been sent other weights or settings for this round, and answers no more. Resume with the "
            "settings, threads and device that the server had, or start a new run"
        )

    def first_figures(self, turn: str, tracked: Metrics) -> Metrics:
        """What a turn tracks, such as its time, need not repeat. So a repeated turn tells its first figures."""
        sums = json.loads(self._masks.answered.first(f"{turn} figures", json.dumps(tracked.sums())))
        return Metrics.of_plain({"sums": {tag: tuple(pair) for tag, pair in sums.items()}, "tallies": {}, "kept": {}})

    def part(self, request: ServerRequest, message: bytes, summands: Summands, turn: str, largest: int) -> MaskedPart:
        """`message` is the digest of the instruction."""
        if self._masks.answered.first(f"{turn} content", summands.digest) != summands.digest:
            raise MessageError(
                "the site has given another answer to this before, and two would give away their difference. Resume "
                "with the settings, and at the site the threads and device, that the run had. If the site's training "
                "does not repeat bit for bit, start a new run"
            )
        slots, holders = [slot.text for slot in summands.terms], Holders(request.holders)
        # Each site vouches for its own marks, and the masks cancel only if all have the same table.
        if holders.held_by(self._place) != set(slots):
            self._masks.answered.sync()
            return MaskedPart(slots, summands.clear)
        if any(len(marks) != self._parties for marks in holders.table.values()) or size_of(holders.summed) > largest:
            raise MessageError("its sum is not over the run's sites, or is too large (site.request_limit_mb)")
        facts = [self._terms, request.step, request.state, message.hex(), list(holders.table.items())]
        asked = hashlib.sha256(json.dumps(facts).encode()).digest()
        try:
            vector = Vector.of(holders.summed, summands.terms, self._parties)
        except OutOfRange as error:
            raise MessageError(str(error)) from None
        self._masks.hide(vector, asked, summands.digest)
        return MaskedPart(slots, summands.clear, vector, asked.hex())


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.resolve_conj().flatten().contiguous().view(torch.uint8).numpy().data
