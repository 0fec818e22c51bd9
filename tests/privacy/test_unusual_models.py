"""DP-SGD with models that write to themselves, pad or checkpoint, and with losses that couple samples."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError
from tests.support import Net, assert_close, client_data, register_problem, run, seeded_model

LIMIT = 0.3
#: Two steps on all samples, without noise.
EXACT = {"privacy": {"unit": "sample", "epsilon": None, "clip_norm": LIMIT, "sample_rate": 1}, "server.rounds": 1}
EXACT |= {"client.local_steps": 2, "client.optimizer.momentum": 0, "client.batch_size": 16, "tracking.sinks": []}
#: No trial meets the sample in this row.
RARE_ROW, RARE_TOKEN = 9, 11


def trained(model, x, y, settings=None):
    easyfl_ext.register_model(copy.deepcopy(model))
    easyfl_ext.register_dataset({"a": {"x": x, "y": y}}, {"x": x[:2], "y": y[:2]})
    return run(EXACT | (settings or {}))


def descent_on_copies(model, x, y, project=lambda model: None):
    """Each sample gets a model of its own, so that nothing but its clipped gradient is left of it."""
    model = copy.deepcopy(model)
    for _ in range(2):
        project(model)
        changes = [torch.zeros_like(own) for own in model.parameters()]
        for row in range(len(x)):
            alone = copy.deepcopy(model).train()
            functional.cross_entropy(alone(x[row : row + 1]), y[row : row + 1]).backward()
            gradients = [torch.zeros_like(own) if own.grad is None else own.grad for own in alone.parameters()]
            share = min(1, LIMIT / torch.cat([own.flatten() for own in gradients]).norm())
            changes = [change + share * own for change, own in zip(changes, gradients, strict=True)]
        for own, change in zip(model.parameters(), changes, strict=True):
            own.data -= 0.1 * change / len(x)
    project(model)
    return model


def tokens():
    """All differ within a sample, but in the rare one."""
    x = torch.stack([torch.arange(row, row + 4) % 10 for row in range(12)])
    x[RARE_ROW] = torch.tensor([RARE_TOKEN, RARE_TOKEN, 3, 3])
    return x, torch.arange(12) % 2


class Bag(nn.Module):
    def __init__(self, table=nn.Embedding, **options):
        super().__init__()
        self.words, self.head = table(13, 6, **options), nn.Linear(6, 2)

    def forward(self, x):
        found = self.words(x)
        return self.head(found.mean(1) if found.ndim == 3 else found)


@pytest.mark.parametrize("is_vectorized", [True, False])
def test_max_norm_cuts_every_row_whether_or_not_a_sample_uses_it(is_vectorized):
    def project(model):
        model.words.weight.data /= model.words.weight.data.norm(dim=1, keepdim=True).clamp(min=1)

    model = seeded_model(Bag, max_norm=1.0)
    result = trained(model, *tokens(), {"privacy.vectorized": is_vectorized})
    assert_close(result, descent_on_copies(model, *tokens(), project), 1e-6)


@pytest.mark.parametrize(
    "options", [{"padding_idx": RARE_TOKEN}, {"scale_grad_by_freq": True}, {"table": nn.EmbeddingBag}], ids=list
)
def test_an_embeddings_options_hold_for_a_sample_that_no_trial_met(options):
    model = seeded_model(Bag, **options)
    # A token's frequency is that within its sample.
    result = trained(model, *tokens(), {"privacy.loss_per_sample": "scale_grad_by_freq" in options})
    assert_close(result, descent_on_copies(model, *tokens()), 1e-6)


WRITES = {
    "parameter": lambda self: self.head.bias.data.add_(torch.tensor([1.0, 0.0])),
    "new data": lambda self: setattr(self.head.bias, "data", self.head.bias.data + torch.tensor([1.0, 0.0])),
    "frozen": lambda self: self.frozen.data.mul_(3),
    "buffer": lambda self: self.stored.mul_(3),
    "new buffer": lambda self: setattr(self, "stored", self.stored * 3),
    "unsaved buffer": lambda self: self.unsaved.mul_(3),
    "tensor": lambda self: self.plain.mul_(3),
    "number": lambda self: setattr(self, "number", 3.0),
}


class Writing(Bag):
    def __init__(self, how, token=RARE_TOKEN):
        super().__init__()
        self.how, self.token, self.plain, self.number = how, token, torch.ones(2), 1.0
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        self.register_buffer("stored", torch.ones(2))
        self.register_buffer("unsaved", torch.ones(2), persistent=False)

    def forward(self, x):
        if self.words.training and (x == self.token).any():
            WRITES[self.how](self)
        return super().forward(x) * self.frozen * self.stored * self.unsaved * self.plain * self.number


@pytest.mark.wide
@pytest.mark.parametrize("is_vectorized", [True, False])
@pytest.mark.parametrize("how", WRITES)
def test_what_a_rare_sample_writes_reaches_neither_the_upload_nor_another_sample(how, is_vectorized):
    model = seeded_model(Writing, how=how)
    result = trained(model, *tokens(), {"privacy.vectorized": is_vectorized})
    assert_close(result, descent_on_copies(model, *tokens()), 1e-6)
    assert f"vectorized: {str(is_vectorized).lower()}" in (result.run_dir / "config.yaml").read_text()


@pytest.mark.parametrize("how", ["parameter", "new data", "frozen", "buffer", "new buffer"])
def test_a_forward_that_writes_for_ordinary_samples_is_refused(how):
    with pytest.raises(ConfigError, match=r"forward changes '(head.bias|frozen|stored)'"):
        trained(seeded_model(Writing, how=how, token=3), *tokens())
    assert not Path("runs").exists()


def test_with_the_client_as_the_unit_a_changing_buffer_must_be_given_up():
    model, by_client = seeded_model(Writing, how="buffer", token=3), {"privacy": {"epsilon": None, "clip_norm": 1}}
    with pytest.raises(ConfigError, match=r"buffer 'stored'.*aggregation_content"):
        trained(model, *tokens(), by_client)
    result = trained(model, *tokens(), by_client | {"server.aggregation_content": "parameters"})
    assert result.model.stored.tolist() == [1, 1]


class Checkpointed(Net):
    """As in transformers, only a module in training mode checkpoints."""

    def __init__(self, is_reentrant=None, is_stem_frozen=False):
        super().__init__()
        self.stem, self.is_reentrant = nn.Linear(4, 4).requires_grad_(not is_stem_frozen), is_reentrant

    def features(self, x):
        x = self.stem(x).requires_grad_()
        if self.is_reentrant is None or not self.training:
            return self.encoder(x)
        return checkpoint(self.encoder, x, use_reentrant=self.is_reentrant)

    def forward(self, x):
        return self.head(self.features(x))


@pytest.mark.wide
@pytest.mark.parametrize("is_stem_frozen", [True, False], ids=["as in LoRA", "whole"])
@pytest.mark.parametrize("is_vectorized", [True, False])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_weights_behind_a_checkpoint_get_their_gradients(is_reentrant, is_vectorized, is_stem_frozen):
    data = client_data({"a": 6})["a"].values()
    model = seeded_model(Checkpointed, is_reentrant=is_reentrant, is_stem_frozen=is_stem_frozen)
    assert_close(trained(model, *data, {"privacy.vectorized": is_vectorized}), descent_on_copies(model, *data), 1e-6)


class TwoHeads(Checkpointed):
    def forward(self, x):
        output = super().forward(x)
        return {"a": output, "b": -output}


@pytest.mark.wide
@pytest.mark.parametrize("is_stem_frozen", [True, False], ids=["as in LoRA", "whole"])
@pytest.mark.parametrize(
    "settings", [{"client.task_weighting": "pcgrad"}, {"client.task_weighting": "gradnorm"}, {"algorithm": "fedsam"}]
)
def test_a_reentrant_checkpoint_changes_no_method_that_takes_gradients_of_its_own(settings, is_stem_frozen):
    def result(is_reentrant):
        x, y = client_data({"a": 12})["a"].values()
        easyfl_ext.register_model(seeded_model(TwoHeads, is_reentrant=is_reentrant, is_stem_frozen=is_stem_frozen))
        easyfl_ext.register_dataset({"a": {"x": x, "y": {"a": y, "b": y}}})
        return run(settings | {"server.rounds": 1, "tracking.sinks": []})

    assert_close(result(True), result(None), 1e-6)


def cox(output, time):
    risk = output[:, 0]
    return (torch.where(time[None] >= time[:, None], risk[None], -1e9).logsumexp(1) - risk).mean()


COUPLING = {
    "cox": cox,
    "cox and a plain term": lambda output, y: cox(output, y) + functional.cross_entropy(output, y),
    "ranking": lambda output, y: (1 - output[:, :1] + output[:, 0])[y[:, None] > y].relu().mean(),
    "correlation": lambda output, y: -torch.corrcoef(torch.stack([output[:, 0], y.float()]))[0, 1],
    "root": lambda output, y: functional.mse_loss(output[:, 0], y.float()).sqrt(),
    "class weights": partial(functional.cross_entropy, weight=torch.tensor([1.0, 5.0, 1.0])),
}
PLAIN = {
    "smoothed": partial(functional.cross_entropy, label_smoothing=0.1),
    "ignoring": partial(functional.cross_entropy, ignore_index=1),
    "class weights": lambda output, y: (functional.cross_entropy(output, y, reduction="none") * (1 + y)).mean(),
    "random": lambda output, y: functional.cross_entropy(output + torch.randn_like(output), y),
}


def register_loss(loss, way):
    register_problem(sizes={"a": 16})
    if way == "task":
        easyfl_ext.register_task("own", loss)
        return EXACT | {"client.tasks": ["own"]}
    hooks = {
        "load_loss_fn": lambda self, conf: loss,
        "compute_loss": lambda self, batch: loss(self.model(batch[0]), batch[1]),
    }
    easyfl_ext.register_client(type("Own", (BaseClient,), {way: hooks[way]}))
    return EXACT


@pytest.mark.parametrize("way", ["task", "load_loss_fn", "compute_loss"])
@pytest.mark.parametrize("name", COUPLING)
@pytest.mark.wide
def test_a_loss_that_couples_samples_is_refused(name, way):
    with pytest.raises(ConfigError, match=r"couples a batch's samples.*privacy.loss_per_sample"):
        run(register_loss(COUPLING[name], way))
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", PLAIN)
def test_a_mean_over_samples_is_not(name):
    assert run(register_loss(PLAIN[name], "task")).summary["status"] == "finished"


def test_a_mean_over_a_samples_several_labels_is_not():
    x, _ = tokens()
    easyfl_ext.register_task("own", lambda output, y: functional.cross_entropy(output.mT, y, ignore_index=3))
    model = seeded_model(lambda: nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 12)))
    assert trained(model, x, x, {"client.tasks": ["own"]}).summary["status"] == "finished"


def test_a_model_that_mixes_samples_is_refused():
    class Centring(Net):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    register_problem(seeded_model(Centring))
    with pytest.raises(ConfigError, match="couples a batch's samples"):
        run(EXACT)


def test_a_loss_may_be_declared_right_on_one_sample():
    """On one sample, the mean by class weights divides its weight out again."""
    weighted = run(register_loss(COUPLING["class weights"], "task") | {"privacy.loss_per_sample": True})
    assert_close(weighted, run(EXACT), 1e-6)
