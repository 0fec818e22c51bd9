"""What a data set gives to a run, and what it tells a model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.holdout import RowKeys
from easyfl_ext.tasks.task import Task
from easyfl_ext.types import Tree

ALL_SPLITS = ("train", "test", "val", "client_test", "unseen_test", "unseen_train")


@dataclass
class DataBundle:
    """A data set's splits, and the facts about it that its tensors do not show.

    Args:
        train: the clients' training samples.
        test: what the server evaluates.
        val: what the best round is chosen on.
        client_test: what the clients evaluate. A run derives either of the two test sets from the other.
        tasks: the losses of the targets, by the names in `y`.
        outputs: the shape that a model must give for each task, or under "" for a single one. What is missing is read
            off the data.
        default_model: used where the config names none.
        extra: plain values that go into the `DataSpec`, and so are saved with the model.
        baselines: the test figures of trivial predictors, name -> tag -> value, to be shown beside a run's.
        after_division: gets the bundle once its rows are divided and returns the final one, so that scales and the like
            can come from training rows alone.
        digest: of the content, which lets a resume notice any change to it.
    """

    train: FederatedDataset
    test: FederatedDataset | None = None
    val: FederatedDataset | None = None
    client_test: FederatedDataset | None = None
    tasks: dict[str, Task] = field(default_factory=dict)
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    default_model: str = ""
    extra: Tree = field(default_factory=dict)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    after_division: "Callable[[DataBundle], DataBundle] | None" = None
    digest: str = ""
    #: Whether scales, categories or a vocabulary come from the clients' rows, as under a user's `after_division`.
    is_fitted: bool = False
    #: Each sample's place among the rows of a table's files, if its reader has left some out.
    source_rows: NDArray[np.intp] | None = None
    #: What a table says of how its rows are to be held out.
    row_keys: RowKeys = field(default_factory=RowKeys, compare=False)
    #: The samples of `data.unseen_clients`: those that are tested, and any on which they first fit personal models.
    unseen_test: FederatedDataset | None = None
    unseen_train: FederatedDataset | None = None
    #: What `transformed_by_client` sets. It acts once the rows are divided.
    client_transform: Callable[[Tensor, str], Tensor] | None = None

    def distinct_splits(self) -> list[FederatedDataset]:
        """Every split that it has, once."""
        splits = (getattr(self, name) for name in ALL_SPLITS)
        return list({id(split): split for split in splits if split is not None}.values())


@dataclass(frozen=True)
class DataSpec:
    """The shapes of one sample, from which a model sizes itself.

    Args:
        input_shape: of one input, without the batch's axis.
        outputs: the shape that the model must give, by task. A single task has the name "".
        extra: the bundle's `extra`.
    """

    input_shape: tuple[int, ...]
    outputs: dict[str, tuple[int, ...]]
    extra: Tree = field(default_factory=dict)

    @property
    def is_multi_task(self) -> bool:
        return "" not in self.outputs

    @property
    def num_classes(self) -> int:
        """The width of a single task's output."""
        return self.outputs[""][0]
