"""What `predict` writes for a time to an event."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from easyfl_ext.datasets.readers.table.preprocessing import FollowUp
from easyfl_ext.tasks.survival import cumulative_hazard, risk_score

#: The times at which survival is given, in mean times, before they are rounded to two digits.
HORIZONS = (0.5, 1, 2)


def survival_columns(name: str, follow_up: FollowUp, output: Tensor) -> dict[str, NDArray[np.float64]]:
    """The risk score and, from a model that gives the hazards, the chance of no event up to a few times."""
    output = output.reshape(len(output), -1)
    columns = {f"risk_{name}": risk_score(output)}
    for share in HORIZONS if output.shape[1] == follow_up.intervals else ():
        time = float(f"{share * follow_up.mean:.2g}")
        hazard = cumulative_hazard(output, torch.full_like(output[:, 0], time / follow_up.mean))
        columns[f"survival_at_{time:.12g}"] = (-hazard).exp()
    return {column: values.numpy().round(6) for column, values in columns.items()}
