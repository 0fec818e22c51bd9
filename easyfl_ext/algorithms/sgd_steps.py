"""What SCAFFOLD and FedNova share: both turn a client's movement back into a mean gradient."""

from easyfl_ext.config import Settings
from easyfl_ext.errors import ConfigError

__all__ = ["effective_steps", "require_steady_sgd"]


def effective_steps(steps: int, momentum: float, nesterov: bool = False) -> float:
    """How far SGD moves in `steps` steps of a constant unit gradient at rate 1. Without momentum, `steps`.

    Args:
        steps: The number of steps.
        momentum: SGD's momentum.
        nesterov: Whether it is Nesterov's.
    """
    distance = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
    return float(steps + momentum * distance if nesterov else distance)


def require_steady_sgd(conf: Settings, algorithm: str) -> None:
    """Raise a `ConfigError` unless clients train by SGD at one rate a round.

    Args:
        conf: The client's config.
        algorithm: Its name, for the message.
    """
    optimizer = conf.optimizer
    if optimizer.type != "SGD" or optimizer.lr_type == "custom" or not optimizer.lr or optimizer.args:
        raise ConfigError(
            f"{algorithm} is defined for SGD at one positive rate a round. "
            "Set client.optimizer.type=SGD, without args, and an lr_type by round, such as constant or poly."
        )
