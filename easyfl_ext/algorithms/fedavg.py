"""FedAvg (McMahan et al., 2017, arXiv 1602.05629): local SGD, then a mean by sample count. The base classes do it."""

from easyfl_ext.registry import register_algorithm

register_algorithm("fedavg")
