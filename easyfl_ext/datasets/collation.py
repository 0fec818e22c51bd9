"""How samples become a batch of (inputs, target), or why they make none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor
from torch.utils.data import default_collate

from easyfl_ext.errors import DataError, EasyFLError, first_line
from easyfl_ext.tasks.nested import Batch, Key, entries, entry

#: From a list of samples to their batch, as for a `DataLoader`.
CollateFunction = Callable[[list[Any]], object]
_FIX = "register_dataset(..., collate_fn=FUNCTION)"


class UnequalSamplesError(DataError):
    """Each sample can be read, but they cannot be stacked."""


@dataclass(frozen=True)
class Collation:
    """`function` joins samples, where stacking does not. `target` is the key of the target in what that gives."""

    function: CollateFunction | None = None
    target: Key | None = None

    def __call__(self, samples: list[object]) -> Batch:
        return self.split(self.join(samples))

    def join(self, samples: list[object]) -> object:
        if self.function is None:
            return _stack(samples)
        try:
            return self.function(samples)
        except EasyFLError:
            raise
        except Exception as error:
            raise DataError(
                f"collate_fn fails on a list of {len(samples)} samples, each {_described(samples[0])}: "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error

    def split(self, batch: object) -> Batch:
        """The inputs are all that is not the target. An object keeps its target too."""
        key, is_listed = self.key_in(batch), isinstance(batch, tuple | list)
        if key is None and isinstance(batch, tuple | list) and len(batch) > 1:
            return cast(Batch, tuple(batch))
        subject = f"{'What collate_fn returns' if self.function else 'A sample'} is {_described(batch)}"
        if key is None and (is_listed or isinstance(batch, Tensor)):
            raise DataError(f"{subject}, but must be a pair (x, y). For several tasks y is a dict.")
        if key is None:
            raise DataError(f"{subject}, and no pair (x, y). Name the target: register_dataset(..., target=KEY).")
        target = entry(batch, key)
        if isinstance(batch, tuple | list) and target is not None:
            fields = getattr(batch, "_fields", ())
            key = fields.index(key) if key in fields else key % len(batch) if isinstance(key, int) else key
        rest = {name: part for name, part in entries(batch).items() if name != key}
        if target is None or callable(target) or not rest:
            raise DataError(f"target is {self.target!r}. {subject}, but must hold that target and an input.")
        if is_listed:
            inputs = tuple(rest.values())
            return cast(Batch, (inputs if len(inputs) > 1 else inputs[0], target))
        return cast(Batch, (rest if isinstance(batch, Mapping) else batch, target))

    def key_in(self, batch: object) -> Key | None:
        """Where a batch has its target. None where it is (x, y, ...), or does not say."""
        if isinstance(batch, tuple | list):
            # A function may have turned samples of any form into a pair.
            is_made_pair = self.function and len(batch) == 2 and entry(batch, self.target or 0) is None
            return None if is_made_pair else self.target
        # Hugging Face's name in a dict, and PyTorch Geometric's on an object.
        usual = "labels" if isinstance(batch, Mapping) else "y"
        return usual if self.target is None and entry(batch, usual) is not None else self.target


def _described(value: object) -> str:
    kind = f"a {type(value).__name__}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)[:8]}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple | list) else kind


def _stack(samples: list[object]) -> object:
    try:
        return default_collate(samples)
    except TypeError as error:
        raise DataError(
            f"The samples cannot be batched ({first_line(error).rpartition('; ')[2]}). Have the data set return "
            f"tensors or numbers, or say how: {_FIX}. For PyTorch Geometric's graphs that is Batch.from_data_list."
        ) from error
    except (RuntimeError, KeyError) as error:
        raise UnequalSamplesError(
            f"The samples cannot be batched, as they differ in length, shape or type ({first_line(error)}). "
            f"Pad them to one shape, or a batch at a time: {_FIX}. Labels that are padded with -100 count in no figure."
        ) from error
