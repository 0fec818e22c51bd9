"""Statistics of a table that are sums over its sites: Table 1, generalised linear models and Cox regression."""

from easyfl_ext.algorithms.statistics.describe import DescribeClient, DescribeOptions, DescribeServer
from easyfl_ext.algorithms.statistics.regression import (
    CoxClient,
    CoxServer,
    GLMClient,
    GLMOptions,
    GLMServer,
    RegressionOptions,
)
from easyfl_ext.registry import register_algorithm

_DEFAULTS = {
    "model": "glm",
    "device": "cpu",
    # A turn is a few matrix products, so workers would cost more than they save.
    "execution": {"backend": "inline"},
    "data": {"dataset": "table", "train_test_split": 1.0},
    # A run ends by itself, and only its last model is worth a test.
    "server": {"rounds": 50, "test_every": 50, "client_share": 1.0},
    # A site's sums are over all its rows, but it holds this key against its `site.min_count`.
    "client": {"batch_size": 4096},
}

register_algorithm("describe", DescribeClient, DescribeServer, DescribeOptions, _DEFAULTS)
register_algorithm("glm", GLMClient, GLMServer, GLMOptions, _DEFAULTS)
register_algorithm("cox", CoxClient, CoxServer, RegressionOptions, _DEFAULTS)
