"""Times to an event, of which some are censored. A target is (time, event), and an output a hazard for each interval.

The loss is the likelihood of a piecewise-constant hazard (Kvamme and Borgan 2021, arXiv:1910.06724). Unlike Cox's it is
a mean over samples, so batches and clients add up, and DP-SGD has a gradient for each sample.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

#: The outputs of a built-in model, unless the data says otherwise.
INTERVALS = 4
#: Below this, the logarithm of a softplus is its argument.
_TINY = -20.0


def _starts_for(output: Tensor) -> Tensor:
    """Where each interval starts, in mean times. They part exponential times evenly, so sites share only the mean."""
    count = output.shape[1]
    return -torch.log1p(-torch.arange(count, device=output.device, dtype=output.dtype) / count)


def cumulative_hazard(output: Tensor, times: Tensor) -> Tensor:
    """Each row's hazard summed up to its time, which is in mean times. The last interval has no end."""
    starts = _starts_for(output)
    spent = (times.unsqueeze(1) - starts).clamp(min=0)
    return (functional.softplus(output) * (spent - functional.pad(spent[:, 1:], (0, 1)))).sum(1)


def _log_hazards(output: Tensor) -> Tensor:
    return torch.where(output < _TINY, output, functional.softplus(output.clamp(min=_TINY)).log())


def hazard_loss(output: Tensor, target: Tensor, mean_time: float = 1.0) -> Tensor:
    """The mean negative log-likelihood, with time counted in units of `mean_time`."""
    output = output.reshape(len(target), -1)
    times, events = target.to(output.dtype).unbind(1)
    times = times / mean_time
    last = (times.unsqueeze(1) >= _starts_for(output)[1:]).sum(1, keepdim=True)
    return (cumulative_hazard(output, times) - events * _log_hazards(output.gather(1, last)).squeeze(1)).mean()


def risk_score(output: Tensor) -> Tensor:
    """Higher for an earlier event: a lone output as it is, or else the logarithm of the intervals' mean hazard."""
    output = output.reshape(len(output), -1).double()
    return output[:, 0] if output.shape[1] == 1 else _log_hazards(output).logsumexp(1) - math.log(output.shape[1])


def concordance(risk: Tensor, time: Tensor, event: Tensor) -> tuple[float, int]:
    """Of the pairs in which one row's event is known to come first: in how many it has the higher risk, and all.

    Equal risks count half. A row that is censored at the time of an event has outlived it.
    """
    has_event = event.numpy() > 0
    order, risks = _ranks(2 * _ranks(time.numpy()) + ~has_event), _ranks(risk.numpy())
    lower = equal = pairs = 0
    # Each pair is counted at the highest bit in which its places in `order` differ, which takes n log² n steps.
    for bit in range(int(order.max(initial=0)).bit_length()):
        is_later, group = (order >> bit) % 2 == 1, (order >> (bit + 1)) * len(order)
        later, is_first = np.sort((group + risks)[is_later]), has_event & ~is_later
        firsts = np.sort((group + risks)[is_first])
        groups = firsts - firsts % len(order)
        start, below, through, end = (
            int(np.searchsorted(later, bound).sum()) for bound in (groups, firsts, firsts + 1, groups + len(order))
        )
        lower, equal, pairs = lower + below - start, equal + through - below, pairs + end - start
    return lower + equal / 2, pairs


def c_index(risk: Tensor, time: Tensor, event: Tensor) -> float:
    """Harrell's concordance."""
    concordant, pairs = concordance(risk, time, event)
    return concordant / pairs if pairs and not risk.isnan().any() else math.nan


def _ranks(values: np.ndarray) -> NDArray[np.int64]:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)
