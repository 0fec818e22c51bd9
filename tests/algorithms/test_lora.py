"""The three ways to average LoRA, against a plain PEFT loop."""

import copy

import pytest
import torch
from torch.nn import functional

from easyfl_ext.errors import ConfigError
from tests.support import register_problem, run
from tests.text_support import run_lora

ONE_ROUND = {"server.rounds": 1, "client.optimizer.momentum": 0, "client.optimizer.lr": 0.5}


def lora_layers(model):
    return [module for module in model.modules() if "lora_A" in dict(module.named_children())]


def merged(model):
    """W + c B A of every layer, by PEFT's own arithmetic."""
    return torch.stack([own.base_layer.weight + own.get_delta_weight("default") for own in lora_layers(model)]).detach()


def factors(model):
    return torch.cat([own.detach().flatten() for name, own in model.named_parameters() if ".lora_" in name])


def trained_by_hand(start, data, cid, trains_a):
    model, (x, y) = copy.deepcopy(start).network.eval(), next(iter(data.loader(100, cid)))
    for layer in lora_layers(model):
        layer.lora_A.requires_grad_(trains_a)
    optimizer = torch.optim.SGD([own for own in model.parameters() if own.requires_grad], 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(model(**x).logits.flatten(0, -2), y.flatten()).backward()
        optimizer.step()
    return model


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "algorithm", "strategy"),
    [
        ("gpt2", "fedavg", "FedAvg"),
        ("gpt2", "ffalora", "FedAvg"),
        ("gpt2", "fedexlora", "equal"),
        ("bert", "fedexlora", "FedAvg"),
    ],
)
def test_a_round_is_the_mean_that_the_method_promises(kind, algorithm, strategy, request):
    name, settings = request.getfixturevalue(kind), ONE_ROUND | ({"data.targets": ["mood"]} if kind == "bert" else {})
    start = run_lora(name, {**settings, "client.optimizer.lr": 0}).model
    settings |= {} if strategy == "equal" else {"server.aggregation_strategy": strategy}
    result = run_lora(name, settings, algorithm=algorithm)
    train = result.data.train
    models = [trained_by_hand(start, train, cid, algorithm != "ffalora") for cid in train.users]
    sizes = [1 if strategy == "equal" else train.size(cid) for cid in train.users]

    def mean(measure):
        return sum(size * measure(model) for size, model in zip(sizes, models, strict=True)) / sum(sizes)

    torch.testing.assert_close(factors(result.model), mean(factors), rtol=0, atol=1e-5)
    gap = (merged(result.model) - mean(merged)).abs().max()
    assert gap > 1e-3 if algorithm == "fedavg" else gap < 1e-5
    sent = sum(own.nbytes for own in models[0].parameters() if own.requires_grad)
    assert result.history[0]["bytes/up"] == 3 * sent


def test_fedexlora_counts_the_residual_that_clients_download(gpt2):
    history, adapter = run_lora(gpt2, algorithm="fedexlora").history, 4 * 2 * (16 + 48)
    # Three clients leave a residual of twice the adapter's rank.
    assert [row["bytes/down"] for row in history] == [3 * adapter, 3 * (adapter + 2 * adapter)]


@pytest.mark.parametrize("algorithm", ["ffalora", "fedexlora"])
def test_a_model_without_lora_is_refused(algorithm):
    register_problem()
    with pytest.raises(ConfigError, match="needs LoRA layers"):
        run(algorithm=algorithm)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server.aggregation_strategy": "median"}, "would undo the defence"),
        ({"server.clip_norm": 1}, "would undo the defence"),
        ({"model_args.lora": {"use_dora": True}}, "one plain LoRA adapter"),
        ({"model_args.dtype": "bfloat16"}, "float32"),
    ],
)
def test_fedexlora_refuses_what_it_could_not_make_exact(gpt2, settings, message):
    with pytest.raises(ConfigError, match=message):
        run_lora(gpt2, settings, algorithm="fedexlora")
