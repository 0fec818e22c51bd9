"""Stacks samples into a batch, or says why they make none."""

from typing import Any

from torch.utils.data import default_collate

from easyfl_ext.errors import DataError


def collate(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except TypeError as error:
        raise DataError(
            f"The samples cannot be batched ({error}). Have the data set return tensors or numbers."
        ) from error
    except RuntimeError as error:
        raise DataError(
            f"The samples cannot be batched, as they differ in length, shape or type ({error}). "
            "Pad or resize them to one shape; labels that are padded with -100 count in no figure."
        ) from error
