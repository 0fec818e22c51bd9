"""Sends an update through a codec."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from easyfl_ext.compression.codecs import Codec


class Transmission(NamedTuple):
    """What the server decodes, what the codec lost on the way, and the size of what travelled."""

    arrived: dict[str, Tensor]
    lost: dict[str, Tensor]
    size: int


def transmit(codec: Codec, update: Mapping[str, Tensor], lost_before: Mapping[str, Tensor]) -> Transmission:
    """Encode and decode `update` plus what was lost before (error feedback; Seide et al., 2014)."""
    owed = {
        # A server may have changed the architecture since.
        name: change + lost_before[name] if name in lost_before and lost_before[name].shape == change.shape else change
        for name, change in update.items()
    }
    flat = torch.cat([change.reshape(-1).float().cpu() for change in owed.values()])
    payload = codec.encode(flat.clone())
    if not isinstance(payload, bytes):
        raise TypeError(f"A codec's encode must return bytes, not {type(payload).__name__}.")
    pieces = codec.decode(payload, len(flat)).split([change.numel() for change in owed.values()])
    arrived = {name: piece.view(owed[name].shape).to(owed[name]) for name, piece in zip(owed, pieces, strict=True)}
    return Transmission(arrived, {name: owed[name] - arrived[name] for name in owed}, len(payload))
