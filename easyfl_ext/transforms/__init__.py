"""What happens to an update between a client's last hook and the server's rule, under any algorithm."""

from easyfl_ext.transforms.attacks import Attack, Round, register_attack
from easyfl_ext.transforms.base import Transform
from easyfl_ext.transforms.codecs import Codec, register_codec

__all__ = ["Attack", "Codec", "Round", "Transform", "register_attack", "register_codec"]
