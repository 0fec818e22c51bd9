"""Learning-rate schedules, and the gradient scaling of the built-in multi-task models."""

import copy

import pytest
import torch

import easyfl_ext
from easyfl_ext import ConfigError, DataSpec, registry
from easyfl_ext.algorithms.mas import GroupedModel
from easyfl_ext.training.rates import PlateauSchedule
from tests.algorithms.mas.mas_support import DATA, TASKS, TaskNet, make_trainer, plain_turn
from tests.plain_support import InOrder, batches, fix_cohorts
from tests.support import assert_close, assert_identical, run, seeded_model

both_clients = pytest.mark.parametrize("algorithm", ["mas", "fedavg"])


def register_losses(**slopes):
    """Give each task a loss that ignores the model, and changes by its slope at every training batch."""
    levels = dict.fromkeys(TASKS, 100.0)
    for task in TASKS:

        def loss(output, target, task=task):
            levels[task] += slopes.get(task, 0) * output.requires_grad
            return 0 * output.sum() + levels[task]

        easyfl_ext.register_task(task, loss)
    easyfl_ext.register_model(seeded_model(TaskNet))
    # 25 batches of one sample: half of the first window.
    data = {"x": torch.zeros(25, 4), "y": dict.fromkeys(TASKS, torch.zeros(25, 2))}
    easyfl_ext.register_dataset(InOrder({"p": data, "q": data}), InOrder({"p": data}))


def run_custom(algorithm, rounds, settings=None):
    own = {"mas.splits": 1, "client.lookahead": "n"} if algorithm == "mas" else {}
    common = {"client.optimizer.lr_type": "custom", "client.batch_size": 1, "server.test_every": rounds}
    server = {"server.rounds": rounds, "server.clients_per_round": 1, "server.random_selection": False}
    return run({**own, **common, **server, **(settings or {})}, algorithm=algorithm)


@pytest.mark.wide
@both_clients
@pytest.mark.parametrize(("slope", "rates"), [(0.1, [0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.025]), (-0.1, [0.1] * 3)])
def test_the_custom_rate_halves_when_the_loss_has_stopped_falling_and_its_window_doubles(algorithm, slope, rates):
    register_losses(a=slope)

    assert [row["lr"] for row in run_custom(algorithm, len(rates)).history] == rates


@both_clients
def test_each_client_keeps_its_own_custom_rate(algorithm):
    register_losses()
    fix_cohorts(algorithm, "ppqp")

    assert [row["lr"] for row in run_custom(algorithm, 4).history] == [0.1, 0.1, 0.1, 0.05]


@both_clients
def test_a_client_stops_its_epochs_below_the_minimum_rate(algorithm, caplog):
    register_losses()
    settings = {"client.local_epoch": 5, "client.minimum_learning_rate": 0.06}
    decay = {"client.optimizer.weight_decay": 0.1, "client.optimizer.momentum": 0}

    result = run_custom(algorithm, 2, settings | decay)

    # Weight decay alone moves the weights, so they count the steps: two epochs, and none in the second round.
    assert_close(result, {name: value * 0.99**50 for name, value in seeded_model(TaskNet).state_dict().items()})
    assert caplog.text.count("below client.minimum_learning_rate") == 1


def test_after_the_split_each_group_halves_its_own_rate():
    register_losses(a=-0.1)
    decay = {"client.optimizer.weight_decay": 0.1, "client.optimizer.momentum": 0}

    result = run_custom("mas", 3, {"mas.groups": [["a"], ["b", "c"]], "mas.merge_rounds": 0, **decay})

    start = seeded_model(TaskNet).encoder.state_dict()
    for group, shrink in zip(result.model.groups, (0.99**75, 0.99**50 * 0.995**25), strict=True):
        assert_close(group.encoder, {name: value * shrink for name, value in start.items()})


def test_a_fall_that_is_lost_in_the_noise_is_no_fall():
    noise = [1.0, -1.0] * 12 + [0.0]

    assert PlateauSchedule().observe([5 + value for value in noise] + [4.9 + value for value in noise], 0.1) == 0.05
    assert PlateauSchedule().observe([5 + value for value in noise] + [4.0 + value for value in noise], 0.1) == 0.1


def test_local_steps_count_steps_of_virtual_batches():
    model = seeded_model(TaskNet)
    expected, _ = plain_turn(model, "p", epochs=3, batch_size=8)

    make_trainer(model, list(batches(DATA["p"], 4)), local_steps=3, virtual_batch_multiplier=2).train()

    assert_close(model, expected)


def test_a_trainer_without_a_model_says_what_to_call():
    trainer = make_trainer(TaskNet(), [])
    trainer.update(None, None, "cpu")

    with pytest.raises(ConfigError, match=r"trainer\.update"):
        trainer.train()


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("shape", [(4,), (3, 8, 8)])
def test_the_gradient_into_the_encoder_is_scaled_by_the_root_of_the_number_of_decoders(shape):
    merged = registry.models["multitask"](DataSpec(shape, dict.fromkeys("abcd", (2,)), {}))
    x = torch.randn(6, *shape)
    for model in (merged, *GroupedModel(merged, ["abc", "d"]).groups):
        plain = copy.deepcopy(model)
        features = plain.encoder(x)
        sum(decoder(features).square().mean() for decoder in plain.decoders.values()).backward()

        sum(output.square().mean() for output in model(x).values()).backward()

        scaled = {name: value / len(model.decoders) ** 0.5 for name, value in gradients(plain.encoder).items()}
        assert_close(gradients(model.encoder), scaled)
        assert_identical(gradients(model.decoders), gradients(plain.decoders))
