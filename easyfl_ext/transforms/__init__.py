"""What happens to an update between a client's last hook and the server's rule, under any algorithm."""

from omegaconf import DictConfig

from easyfl_ext.attacks.adversary import Adversary
from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.inspection import overrides
from easyfl_ext.privacy.transforms import NoShares, PrivateClipping
from easyfl_ext.transforms.attacks import Attack, Round, register_attack
from easyfl_ext.transforms.base import Transform
from easyfl_ext.transforms.clipping import Clipping
from easyfl_ext.transforms.codecs import Codec, Coding, make_codec, register_codec

__all__ = ["Attack", "Codec", "Round", "Transform", "register_attack", "register_codec"]


def transforms_of(
    conf: DictConfig, side: str, adversary: Adversary | None = None, private_norm: float | None = None
) -> tuple[Transform, ...]:
    """The run's transforms that have the method `side`, in the one order in which they apply."""
    codec, limit = make_codec(conf.compression.upload, conf.compression.ratio), conf.server.clip_norm
    in_order = [
        adversary if adversary and adversary.attack.uses("corrupt") else None,
        None if codec is None else Coding(codec, conf.compression.error_feedback),
        None if limit is None else Clipping(limit),
        NoShares() if privacy_unit(conf) == "sample" else None,
        # Last, so that nothing can undo the bound on which the noise is set.
        None if private_norm is None else PrivateClipping(private_norm),
    ]
    return tuple(step for step in in_order if step is not None and overrides(type(step), Transform, side))
