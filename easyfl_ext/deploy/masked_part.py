"""A site's part in a masked sum."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from easyfl_ext.deploy.identity import Identity
from easyfl_ext.deploy.masks import Masks
from easyfl_ext.deploy.protocol import ServerRequest, Terms
from easyfl_ext.messages import MessageError
from easyfl_ext.sums import fixed_point
from easyfl_ext.sums.fixed_point import OutOfRange, Vector, size_of
from easyfl_ext.sums.holders import Holders
from easyfl_ext.types import Tree


@dataclass
class Summands:
    """What the gate lets into a sum, and what it lets go beside that in the clear."""

    terms: fixed_point.Terms
    clear: Tree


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

    def part(self, request: ServerRequest, message: bytes, summands: Summands, largest: int, *turns: str) -> MaskedPart:
        """`message` is the digest of the instruction. Each of `turns` gets one answer in the run."""
        slots, holders = [slot.text for slot in summands.terms], Holders(request.holders)
        # Each site vouches for its own marks, and the masks cancel only if all have the same table.
        if holders.held_by(self._place) != set(slots):
            return MaskedPart(slots, summands.clear)
        if any(len(marks) != self._parties for marks in holders.table.values()) or size_of(holders.summed) > largest:
            raise MessageError("its sum is not over the run's sites, or is too large (site.request_limit_mb)")
        facts = [self._terms, request.step, request.state, message.hex(), list(holders.table.items())]
        asked = hashlib.sha256(json.dumps(facts).encode()).digest()
        try:
            vector = Vector.of(holders.summed, summands.terms, self._parties)
        except OutOfRange as error:
            raise MessageError(str(error)) from None
        self._masks.hide(vector, asked, _digest(summands.terms), turns)
        return MaskedPart(slots, summands.clear, vector, asked.hex())


def _digest(terms: fixed_point.Terms) -> bytes:
    digest = hashlib.sha256()
    for slot, term in sorted(terms.items(), key=lambda item: item[0].text):
        digest.update(f"{slot.text}{term.factor!r}".encode())
        if isinstance(term.values, Tensor):
            digest.update(term.values.resolve_conj().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(term.values).encode())
    return digest.digest()
