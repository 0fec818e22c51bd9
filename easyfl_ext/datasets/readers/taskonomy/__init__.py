"""`taskonomy`: the real indoor images of Zamir et al. (CVPR 2018), read from disk. Each client is a building."""

from easyfl_ext.datasets.readers.taskonomy.dataset import build_taskonomy

__all__ = ["build_taskonomy"]
