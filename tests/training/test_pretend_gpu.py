"""Every algorithm and feature on a pretend card, which refuses to mix devices and finds races between lanes.

Its numbers are the CPU's, so each run must have the bits of ordinary steps on a CPU.
"""

import pytest

import easyfl_ext
from benchmarks import bits
from easyfl_ext import registry
from tests.algorithms.statistics import studies
from tests.training import cpu_graphs
from tests.training.pretend_gpu import pretend_gpu

pytestmark = pytest.mark.slow
WEIGHTINGS = ("gradnorm", "uncertainty", "pcgrad")
FEATURES = {
    **bits.FEATURES,
    **bits.FURTHER_FEATURES,
    **{name: {"client.task_weighting": name} for name in WEIGHTINGS},
    "backdoor": {"attack.type": "backdoor", "attack.share": 0.4},
    "batch_norm": {"model_args.norm": True},
    "class_weights": {"client.class_weights": "balanced"},
    "metrics": {"metrics": ["auc", "f1"]},
    "secure_aggregation": {"server.secure_aggregation": True, "server.clients_per_round": len(bits.SIZES)},
    "task_pictures": {},
}
#: The features that need other data than vectors with one label.
PROBLEMS = dict.fromkeys(WEIGHTINGS, "tasks") | dict.fromkeys(("backdoor", "batch_norm"), "images")
PROBLEMS["task_pictures"] = "task_images"
REFUSED = ("private_attacked",)


def outcome(settings):
    result = easyfl_ext.run(settings)
    return bits.bits_of(result), {name: result.summary.get(name) for name in ("coefficients", "kaplan_meier")}


def assert_as_on_a_cpu(settings, caplog):
    bits.register_problems()
    settings = settings | {"tracking.log_level": "INFO"}
    with pytest.MonkeyPatch.context() as patch:
        # For the fused optimisers and the larger stacks of a GPU.
        cpu_graphs.use_streams(patch)
        expected = outcome(settings | {"execution.graphs": False, "execution.lanes": 1})
    with pretend_gpu():
        found = outcome(settings | {"device": "cuda", "execution.lanes": 2})
    assert found == expected
    assert "In the check at the start" not in caplog.text


@pytest.mark.parametrize("algorithm", list(registry.algorithms))
def test_every_algorithm(algorithm, caplog):
    if algorithm in bits.STATISTICS:
        table = studies.config(studies.patients(), "logistic" if algorithm == "glm" else "cox")
        assert_as_on_a_cpu(table | {"algorithm": algorithm, "device": "cpu"}, caplog)
    else:
        assert_as_on_a_cpu(bits.settings_of(algorithm), caplog)


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in ("plain", *REFUSED)])
def test_every_feature(feature, caplog):
    assert_as_on_a_cpu(bits.settings_of("fedavg", PROBLEMS.get(feature, "")) | FEATURES[feature], caplog)
