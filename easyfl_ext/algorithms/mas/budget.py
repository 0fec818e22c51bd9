"""How many groups a budget of time allows. Time is estimated from counted work, so every machine decides alike."""

import math
import statistics
from collections.abc import Callable, Iterable

import torch
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.algorithms.mas.updates import UPDATES


def encoder_share(model: nn.Module, forward: Callable[[], object]) -> float:
    """The encoder's share of the arithmetic in `forward`, a pass through `model`."""
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, which would slow every start.

    encoder, counter, marks = model.get_submodule("encoder"), FlopCounterMode(display=False), []
    with (
        encoder.register_forward_pre_hook(lambda *_: marks.append(-counter.get_total_flops())),
        encoder.register_forward_hook(lambda *_: marks.append(counter.get_total_flops())),
        torch.no_grad(),
        counter,
    ):
        forward()
    # Torch does not count every layer, an LSTM for one. Taking all work for the encoder's errs within the budget.
    return round(sum(marks) / counter.get_total_flops(), 3) if sum(marks) else 1.0


def estimated_time(conf: DictConfig, splits: int, tasks: int, sizes: Iterable[int]) -> float:
    """The training time of a run that measures, over all-in-one's, for clients with `sizes` samples.

    A backward pass counts as two forward ones. Each group but the first adds an encoder to the rounds after the split.
    """
    mas, rounds, share = conf.mas, conf.server.rounds, conf.mas.encoder_share
    # The work of each task alone, in its decoder and the encoder.
    alone = tasks * share + 1 - share
    if mas.measure == UPDATES:
        measuring = mas.affinity_rounds * alone
    else:
        turns = [_batches(conf.client, size) for size in sizes]
        measured = statistics.fmean(math.ceil(batches / conf.client.lookahead_step) for batches in turns)
        # Each task takes a backward pass. Lookahead then runs the whole model for it.
        passes = 2 * alone + tasks * (mas.measure == "lookahead")
        measuring = mas.affinity_rounds * passes / 3 * measured / max(statistics.fmean(turns), 1)
    return 1 + (measuring + (rounds - mas.merge_rounds) * (splits - 1) * share) / rounds


def _batches(client: DictConfig, size: int) -> int:
    if client.local_steps:
        return client.local_steps * client.virtual_batch_multiplier
    return client.local_epoch * (math.floor if client.drop_last else math.ceil)(size / client.batch_size)
