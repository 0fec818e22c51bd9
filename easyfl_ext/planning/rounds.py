"""How many rounds a run takes whose config leaves that open."""

import logging
import math
from collections.abc import Sequence

from omegaconf import DictConfig

from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.config.schema import USUAL_ROUNDS

logger = logging.getLogger(__name__)
#: The default model and optimiser settle on a table in about 300 steps, of 32 rows each.
ROWS_TO_SETTLE, MOST_ROUNDS = 10_000, 100


def choose_rounds(conf: DictConfig, table_sizes: Sequence[int]) -> None:
    """`table_sizes` are the clients' numbers of training rows, or none for other data than a table.

    Only the data decides, so that settings are compared over equal rounds. A private run pays for each round.
    """
    conf.server.rounds = USUAL_ROUNDS
    if any(table_sizes) and not privacy_unit(conf):
        # A round moves the model as far as the clients do, weighted by their sizes.
        rows = sum(size * size for size in table_sizes) / sum(table_sizes)
        conf.server.rounds = min(MOST_ROUNDS, USUAL_ROUNDS * math.ceil(ROWS_TO_SETTLE / rows / USUAL_ROUNDS))
        logger.info("server.rounds is %d, for clients of about %d rows.", conf.server.rounds, rows)
