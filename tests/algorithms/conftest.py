import pytest

import easyfl_ext
from tests.algorithms.support import BATCH, COHORTS, DATA, DECAY, EPOCHS, RATE
from tests.plain_support import InOrder, fix_cohorts
from tests.support import (
    run,
)


@pytest.fixture
def simulate(caplog):
    def simulate(algorithm, model, options=None, momentum=0.0, batched=False, settings=None):
        easyfl_ext.register_model(model)
        easyfl_ext.register_dataset(InOrder(DATA), InOrder(DATA))
        fix_cohorts(algorithm, COHORTS)
        common = {
            "server.rounds": len(COHORTS),
            "server.test_every": len(COHORTS),
            "client.batch_size": BATCH,
            "client.local_epoch": EPOCHS,
            "client.optimizer.lr": RATE,
            "client.optimizer.momentum": momentum,
            "client.optimizer.weight_decay": DECAY,
            "execution.batched": batched,
            "tracking.log_level": "DEBUG",
        }
        own = {f"{algorithm}.{key}": value for key, value in (options or {}).items()}
        result = run({**common, **own, **(settings or {})}, algorithm=algorithm)
        assert ("ordinary path" not in caplog.text) == batched
        return result

    return simulate
