"""Ratings that are divided among clients, for SGDMF. It is for users' programs: the core must not import it."""

from easyfl_ext.algorithms.sgdmf.dataset import RatingsDataset, divide_ratings

__all__ = ["RatingsDataset", "divide_ratings"]
