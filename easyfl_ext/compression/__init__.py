"""Codecs for uploads."""

from easyfl_ext.compression.codecs import Codec, register_codec

__all__ = ["Codec", "register_codec"]
