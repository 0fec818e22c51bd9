"""Refusals that several algorithms share. Each raises a `ConfigError`, and belongs in `check_setup`."""

from omegaconf import DictConfig

from easyfl_ext.client import BaseClient
from easyfl_ext.config import Settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.server import settings_on_updates

__all__ = [
    "refuse_sample_privacy",
    "require_dense_steps",
    "require_one_phase",
    "require_one_repeater",
    "require_plain_mean",
]


def require_plain_mean(conf: DictConfig, reason: str) -> None:
    """For a server whose mathematics holds only for a mean of the uploads. `reason` begins the message.

    Args:
        conf: The run's config.
        reason: The start of the message.
    """
    if "rule" in settings_on_updates(conf).values():
        raise ConfigError(f"{reason}. Unset server.aggregation_strategy and server.mixing, or use fedavg.")


def require_dense_steps(conf: Settings, algorithm: str) -> None:
    """For a client that steps along something other than the gradient of the loss at its weights.

    Args:
        conf: The client's config.
        algorithm: Its name, for the message.
    """
    if conf.optimizer.type in ("LBFGS", "SparseAdam"):
        raise ConfigError(
            f"{algorithm} hands the optimiser a dense gradient from other weights, which {conf.optimizer.type} "
            "cannot use. Set client.optimizer.type to SGD or Adam."
        )


def require_one_phase(client: type[BaseClient], conf: Settings, algorithm: str) -> None:
    """For a client that carries weights from step to step, and so needs one model and one optimiser in a turn.

    Args:
        client: The client's class, with its mixins.
        conf: The client's config.
        algorithm: Its name, for the message.
    """
    if len(client.run_epochs_calls(conf)) != 1:
        raise ConfigError(
            f"{algorithm} follows one model through a turn, and {client.__name__} trains in several phases. "
            "Change client.mixins."
        )


def require_one_repeater(client: type[BaseClient]) -> None:
    """For a class that sets `repeats_loss`, as its `compute_loss` runs the next one at weights of its own choice.

    Args:
        client: The client's class, with its mixins.
    """
    names = [cls.__name__ for cls in client.__mro__ if vars(cls).get("repeats_loss")]
    if len(names) > 1:
        raise ConfigError(f"{names[0]} and {names[1]} each choose where the gradient is taken. Change client.mixins.")


def refuse_sample_privacy(conf: Settings, reason: str) -> None:
    """For a client whose samples reach its upload by another way than DP-SGD's noisy gradients.

    Args:
        conf: The client's config.
        reason: By which way, for the message.
    """
    privacy = conf.get("privacy")
    is_on = isinstance(privacy, dict) and any(map(privacy.get, ("epsilon", "clip_norm", "clip_quantile")))
    if is_on and conf.privacy.get("unit") == "sample":
        raise ConfigError(f"This run cannot be private for each sample: {reason}. Use another algorithm.")
