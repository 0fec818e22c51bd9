"""What SCAFFOLD and FedNova share: both turn a client's movement back into a mean gradient."""

from typing import Any

from easyfl_ext.errors import ConfigError


def effective_steps(steps: int, momentum: float) -> float:
    """How far SGD moves in `steps` steps of a constant unit gradient at rate 1. Without momentum, `steps`."""
    return float((steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum))


def require_steady_sgd(conf: Any, algorithm: str) -> None:
    if conf.optimizer.type != "SGD" or conf.optimizer.lr_type == "custom" or not conf.optimizer.lr:
        raise ConfigError(
            f"{algorithm} is defined for SGD at one positive rate a round. "
            "Set client.optimizer.type=SGD, and client.optimizer.lr_type to constant or poly."
        )
