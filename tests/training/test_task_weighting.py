"""GradNorm, uncertainty and PCGrad, against their identities and against plain loops."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient
from easyfl_ext.errors import ConfigError
from easyfl_ext.training.task_weighting import METHODS, PCGrad, Uncertainty
from tests.algorithms.mas.mas_support import BATCH, DATA, RATE, SIZES, TASKS, TaskNet, losses_of, register_tasks
from tests.coordinator.test_resume import interrupted
from tests.plain_support import InOrder, batches, mean, state, with_state
from tests.support import assert_close, assert_identical, assert_same_run, differ, register_problem, run, seeded_model
from tests.training import cpu_graphs

PLAIN_SGD = {"client.optimizer": {"momentum": 0, "weight_decay": 0, "lr_type": "constant"}}
MAS = {"algorithm": "mas", "mas": {"merge_rounds": 1, "groups": [["a", "b"], ["c"]]}}
ALL_IN_ONE = {"algorithm": "mas", "mas.splits": 1}
RATE_OF_WEIGHTS = 0.025


def run_with(method, settings=None):
    return run({"server.clients_per_round": 3, **PLAIN_SGD, "client.task_weighting": method, **(settings or {})})


def flat_gradient(loss, parameters, **options):
    found = torch.autograd.grad(loss, list(parameters), retain_graph=True, materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in found])


class PlainWeights:
    """One client's weights, learnt by autograd and torch's Adam from the papers' own objectives."""

    def __init__(self, method):
        self.method, self.first = method, None
        self.values = torch.full((len(TASKS),), float(method == "gradnorm"), requires_grad=True)
        self.optimizer = torch.optim.Adam([self.values], RATE_OF_WEIGHTS)

    def loss(self, model, losses):
        factors = self.values.detach().clone()
        if self.method == "uncertainty":
            factors, own = (-factors).exp(), ((-self.values).exp() * losses.detach() + self.values).sum()
        else:
            self.first = losses.detach() if self.first is None else self.first
            norms = torch.stack([flat_gradient(loss, model.encoder.parameters()).norm() for loss in losses])
            sizes, left = self.values * norms, losses.detach() / self.first
            own = (sizes - (sizes.mean() * (left / left.mean()) ** 1.5).detach()).abs().sum()
        self.optimizer.zero_grad()
        own.backward()
        self.optimizer.step()
        if self.method == "gradnorm":
            self.values.data *= len(TASKS) / self.values.data.sum()
        return (factors * losses).sum()


@pytest.mark.parametrize("settings", [{}, pytest.param(ALL_IN_ONE, marks=pytest.mark.slow)], ids=["fedavg", "mas"])
@pytest.mark.parametrize("method", ["gradnorm", "uncertainty"])
def test_learnt_weights_stay_with_their_client_as_in_a_plain_loop(method, settings):
    model, kept = register_tasks(), {cid: PlainWeights(method) for cid in SIZES}
    result = run_with(method, settings)
    for _ in range(3):
        uploads = []
        for cid in SIZES:
            own = copy.deepcopy(model)
            optimizer = torch.optim.SGD(own.parameters(), RATE)
            for x, y in batches(DATA[cid], BATCH):
                optimizer.zero_grad()
                kept[cid].loss(own, torch.stack(list(losses_of(own, x, y).values()))).backward()
                optimizer.step()
            uploads.append(state(own))
        model = with_state(model, mean(uploads, list(SIZES.values())))
    assert_close(result, model)
    last = result.history[-1]
    assert last["train/loss"] == pytest.approx(sum(last[f"train/loss/{task}"] for task in TASKS))
    assert last["task_weight/a"] != 1


def projected(gradient, others):
    for other in others:
        gradient = gradient - min(0, gradient @ other) * other / (other @ other)
    return gradient


def test_pcgrad_is_its_plain_loop():
    model = register_tasks()
    result = run_with("pcgrad", {"client.tasks": ["a", "b"], "client.task_weights": {"b": 3}, "server.rounds": 1})
    uploads, conflicts = [], 0
    for cid in SIZES:
        own = copy.deepcopy(model)
        for x, y in batches(DATA[cid], BATCH):
            losses = losses_of(own, x, y)
            a, b = flat_gradient(losses["a"], own.parameters()), flat_gradient(3 * losses["b"], own.parameters())
            conflicts += int(a @ b < 0)
            stepped = nn.utils.parameters_to_vector(own.parameters()) - RATE * (projected(a, [b]) + projected(b, [a]))
            nn.utils.vector_to_parameters(stepped.detach(), own.parameters())
        uploads.append(state(own))
    assert conflicts
    assert_close(result, mean(uploads, list(SIZES.values())))


def pcgrad_of(gradients, method):
    point = nn.ParameterList([torch.full((gradients.shape[1],), 0.3)])
    method.weigh(dict(enumerate(gradients @ point[0] + 9)), point, "").backward()
    return point[0].grad


def test_pcgrad_projects_on_the_original_gradients_in_random_orders():
    method = PCGrad(0)
    assert pcgrad_of(torch.tensor([[1.0, 0], [-1, 1]]), method).tolist() == [0.5, 1.5]
    three = torch.tensor([[1.0, 0.1, 0.2], [-0.7, 0.9, 0], [-0.4, -1.1, 0.3]])
    by_task = [
        [projected(three[task], three[list(order)]) for order in itertools.permutations({0, 1, 2} - {task})]
        for task in range(3)
    ]
    possible = torch.stack([sum(choice) for choice in itertools.product(*by_task)])
    nearest = [(possible - pcgrad_of(three, method)).norm(dim=1).min(0) for _ in range(12)]
    assert max(found.values for found in nearest) < 1e-6
    assert len({int(found.indices) for found in nearest}) > 2


def test_uncertainty_tends_to_the_log_of_a_fixed_loss():
    method, losses = Uncertainty(RATE_OF_WEIGHTS), {"a": 0.2, "b": 7.0}
    for _ in range(500):
        method.weigh({task: torch.tensor(loss, requires_grad=True) for task, loss in losses.items()}, nn.Module(), "")
    for task, loss in losses.items():
        assert method.state_dict()[""][task]["s"] == pytest.approx(math.log(loss), abs=1e-3)


def test_uncertainty_frozen_at_zero_is_the_plain_sum():
    register_tasks()
    assert_identical(run_with("uncertainty", {"client.task_weighting_lr": 0}), run_with("fixed"))


def test_gradnorm_leaves_identical_tasks_alone():
    model = seeded_model(TaskNet)
    model.decoders.update({task: copy.deepcopy(model.decoders["a"]) for task in TASKS})
    easyfl_ext.register_model(model)
    same = {cid: {"x": own["x"], "y": dict.fromkeys(TASKS, own["y"]["a"])} for cid, own in DATA.items()}
    easyfl_ext.register_dataset(InOrder(same), InOrder(same))
    assert_close(run_with("gradnorm"), run_with("fixed"))


def test_gradnorms_weights_sum_to_each_groups_size_after_the_split():
    register_tasks()
    merged, *_, split = run_with("gradnorm", MAS).history
    assert sum(merged[f"task_weight/{task}"] for task in TASKS) == pytest.approx(3)
    assert (split["task_weight/a"] + split["task_weight/b"], split["task_weight/c"]) == pytest.approx((2, 1))
    assert split["task_weight/a"] != pytest.approx(1)


@pytest.mark.parametrize("method", METHODS)
def test_a_task_without_labels_takes_no_part(method):
    model = seeded_model(TaskNet)
    easyfl_ext.register_model(model)
    blank = {
        cid: {"x": own["x"], "y": {**own["y"], "c": torch.full((SIZES[cid], 2), -100)}} for cid, own in DATA.items()
    }
    easyfl_ext.register_dataset(InOrder(blank), InOrder(blank))
    with_blank = run_with(method, {"data.target_types": {"c": "multilabel"}})
    assert_close(with_blank, run_with(method, {"client.tasks": ["a", "b"]}))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_resume_across_the_split_is_exact(method):
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    interrupted(lambda: run_with(method, {**MAS, "task_id": "x"}), 2)
    assert_same_run(easyfl_ext.resume("runs/x"), run_with(method, MAS), personal=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradnorm", "pcgrad"])
def test_workers_and_a_device_with_graphs_give_the_same_run(method, monkeypatch, caplog):
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    inline = run_with(method, MAS)
    assert_same_run(run_with(method, {**MAS, "execution.backend": "process", "execution.workers": 2}), inline)
    cpu_graphs.use_streams(monkeypatch)
    assert_same_run(run_with(method, MAS), run_with(method, {**MAS, "execution.graphs": False}))
    assert sum("not replayed: client.task_weighting" in message for message in caplog.messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedprox", "scaffold", "feddyn", "fedrep", "ditto", "local", "centralized"])
@pytest.mark.parametrize("method", METHODS)
def test_other_algorithms_take_it(method, algorithm):
    register_tasks()
    weighted, plain = (run_with(name, {"algorithm": algorithm}) for name in (method, "fixed"))
    cid = weighted.clients[0]
    assert differ(weighted.client_model(cid), plain.client_model(cid))
    if algorithm == "ditto":
        assert_identical(weighted, run_with(method))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, MAS], ids=["fedavg", "mas"])
def test_a_mixin_still_changes_the_weighted_loss(settings):
    class Doubled(BaseClient):
        calls_super = True

        def compute_loss(self, batch):
            return 2 * super().compute_loss(batch)

    register_tasks()
    easyfl_ext.register_client(Doubled, name="doubled")
    doubled = run_with("gradnorm", {**settings, "client.mixins": ["doubled"], "client.optimizer.lr": RATE / 2})
    assert_close(doubled, run_with("gradnorm", settings))


@pytest.mark.slow
def test_a_users_own_loss_is_refused_unless_it_lists_the_key_and_a_wrong_name_all_the_same():
    class Own(BaseClient):
        def compute_loss(self, batch):
            return sum(losses_of(self.model, *batch).values())

    register_tasks()
    easyfl_ext.register_client(Own)
    with pytest.raises(ConfigError, match=r"round 0.*has no effect on Own"):
        run_with("pcgrad", {"server.on_client_error": "skip"})
    Own.config_keys = ["client.task_weighting"]
    assert_identical(run_with("pcgrad"), run_with("fixed"))
    with pytest.raises(ConfigError, match="cannot be 'dwa'"):
        run_with("dwa")


def test_what_cannot_be_right_is_refused():
    register_tasks()
    with pytest.raises(ConfigError, match="Did you mean 'gradnorm'"):
        run_with("grad_norm")
    with pytest.raises(ConfigError, match="LBFGS needs one fixed loss"):
        run_with("pcgrad", {"client.optimizer.type": "LBFGS"})
    register_problem()
    with pytest.raises(ConfigError, match="this run has one"):
        run_with("gradnorm")
