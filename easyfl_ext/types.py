"""Names for the types that hooks are given."""

from typing import Any

import torch

__all__ = ["CPU", "Device", "Tree"]

#: Where tensors are: `"cpu"`, `"cuda:0"` or a `torch.device`.
Device = str | torch.device
#: Plain values by name, nested: a config, a summary, a broadcast.
Tree = dict[str, Any]
#: EasyFL's name for the default device.
CPU = "cpu"
