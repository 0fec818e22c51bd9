"""The MAS client."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn

from easyfl_ext.algorithms.mas.trainer import Trainer
from easyfl_ext.client import BaseClient
from easyfl_ext.config import option
from easyfl_ext.distributed import CPU
from easyfl_ext.errors import ConfigError
from easyfl_ext.scope import turn_scope
from easyfl_ext.tracking.console import details


@dataclass
class MASClientOptions:
    lookahead: str = option("n", choices=("y", "n"), aliases={True: "y", False: "n", "true": "y", "false": "n"})
    lookahead_step: int = option(10, at_least=1)


class MASClient(BaseClient):
    """Trains all tasks with a `Trainer`, and holds no model between turns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        conf = self.conf
        self.trainer = Trainer(self.cid, conf, self.load_loader(conf), None, None, self.load_loss_fn(conf), self.device)

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Any) -> None:
        require_multi_task(model)

    def scheduled_rate(self, conf: Any) -> float:
        is_own = conf.optimizer.lr_type == "custom" and self.trainer.lr is not None
        return float(self.trainer.lr or 0) if is_own else super().scheduled_rate(conf)

    def train(self, conf: Any, device: Any = CPU) -> None:
        self._put_model_on(device)
        self.trainer.update(self.model, self.load_optimizer(conf), device)
        transference = self.trainer.train()
        self.train_loss = self.trainer.epoch_losses
        if conf.lookahead == "y":
            turn_scope().ledger.then(functools.partial(_log_transference, conf.round_id, self.cid, transference))

    def post_upload(self) -> None:
        self.model = self.compressed_model = None


def _log_transference(round_id: int, cid: str, transference: dict[str, dict[str, float]]) -> None:
    shown = {
        source: {target: float(f"{score:.4g}") for target, score in row.items()} for source, row in transference.items()
    }
    details.info("Round %d - Client %s transference: %s", round_id, cid, shown)


def require_multi_task(model: nn.Module) -> None:
    if not isinstance(getattr(model, "encoder", None), nn.Module) or not isinstance(
        getattr(model, "decoders", None), nn.ModuleDict
    ):
        raise ConfigError(
            "MAS needs several tasks, and a model with an `encoder` and `decoders` (a ModuleDict, task -> module) "
            "that returns a dict, task -> output. Try data.dataset=rooms model=multitask."
        )
