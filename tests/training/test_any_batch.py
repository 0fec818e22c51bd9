"""Batches and outputs of any form train as a plain PyTorch loop does."""

import collections
import copy
import dataclasses
import functools
import itertools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, DataError, EasyFLError
from easyfl_ext.tasks import TOKENS
from easyfl_ext.tasks.scope import turn_scope
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    Net,
    assert_close,
    assert_identical,
    assert_same_run,
    client_data,
    run,
    seeded_model,
)
from tests.training import cpu_graphs
from tests.training.batch_problems import SIZES, graphs, lstm, nodes, pad_dicts, transformer

SHORT = {"server.rounds": 2, "server.clients_per_round": 3}
# Importing PyTorch Geometric takes seconds.
PROBLEMS = [lstm, transformer, *(pytest.param(one, marks=pytest.mark.slow) for one in (graphs, nodes))]


def plain_federation(problem, batches, rounds, alpha):
    """FedAvg, or with `alpha` FedDyn, in which every client takes its `batches` of the round."""
    model = copy.deepcopy(problem.model)
    w = nn.utils.parameters_to_vector(model.parameters()).detach()
    h, g = torch.zeros_like(w), dict.fromkeys(SIZES, torch.zeros_like(w))
    for round_id in range(rounds):
        trained = {}
        for cid in SIZES:
            nn.utils.vector_to_parameters(w.clone(), model.parameters())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            for samples in batches[round_id, cid]:
                own = nn.utils.parameters_to_vector(model.parameters())
                loss = functional.cross_entropy(*problem.plain(model, problem.collate_fn(samples)))
                optimizer.zero_grad()
                (loss - g[cid] @ own + alpha / 2 * (own - w).square().sum()).backward()
                optimizer.step()
            trained[cid] = nn.utils.parameters_to_vector(model.parameters()).detach()
            g[cid] = g[cid] - alpha * (trained[cid] - w)
        mean = sum(trained.values()) / len(SIZES)
        h = h - alpha * (mean - w)
        w = mean - h / alpha if alpha else sum(trained[cid] * SIZES[cid] for cid in SIZES) / sum(SIZES.values())
    nn.utils.vector_to_parameters(w, model.parameters())
    return model


@pytest.mark.wide
@pytest.mark.parametrize("algorithm", ["fedavg", "feddyn"])
@pytest.mark.parametrize("make", PROBLEMS)
def test_a_run_equals_a_plain_federation(make, algorithm):
    problem, batches = make(), collections.defaultdict(list)

    def noting(samples):
        if turn_scope().address[-1:] == ("train",):
            batches[turn_scope().address[1:3]].append(samples)
        return problem.collate_fn(samples)

    problem.register(noting)
    result = run({**SHORT, "server.rounds": 3, "server.batch_size": 4}, algorithm=algorithm)
    for (_, cid), own in batches.items():
        assert sorted(map(id, itertools.chain(*own))) == sorted(map(id, problem.train[cid]))
    expected = plain_federation(problem, batches, 3, 0.1 if algorithm == "feddyn" else 0)
    gap = max((value - expected.state_dict()[name]).abs().max() for name, value in result.model.state_dict().items())
    print(f"{make.__name__}, {algorithm}: the largest difference in a weight is {gap:.1e}")
    assert_close(result, expected)
    logits, labels = problem.plain(expected, problem.collate_fn(problem.test))
    assert result.metrics["test/loss"] == pytest.approx(functional.cross_entropy(logits, labels).item(), abs=1e-5)
    right = (logits.argmax(1) == labels)[labels != -100]
    assert result.metrics["test/accuracy"] == pytest.approx(100 * right.float().mean().item())


@pytest.mark.slow
@pytest.mark.parametrize("make", [lstm, transformer, graphs])
def test_every_algorithm_takes_them_and_resumes(make):
    make().register()
    # The ones left out need a layer of their own kind.
    everyone = sorted(set(CLASSIFICATION_ALGORITHMS) - {"fedbn", "heterofl", "ffalora", "fedexlora"})
    for algorithm in everyone if make is lstm else ("moon", "fedrep"):
        whole = run({**SHORT, "server.rounds": 3}, algorithm=algorithm)
        assert_identical(easyfl_ext.resume(run(SHORT, algorithm=algorithm).run_dir, ["server.rounds=3"]), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings"),
    [(lstm, {"execution.backend": "process", "execution.workers": 1}), (graphs, {"client.num_workers": 1})],
)
def test_other_processes_give_the_same_run(make, settings):
    make().register()
    assert_same_run(run({**SHORT, **settings}, algorithm="ditto"), run(SHORT, algorithm="ditto"))


@pytest.mark.slow
@pytest.mark.parametrize("make", [transformer, graphs])
def test_the_fast_paths_take_them_or_say_why_not(make, monkeypatch, caplog):
    make().register()
    cpu_graphs.use_streams(monkeypatch)
    expected = run({**SHORT, "execution.batched": True, "execution.graphs": False})
    assert "collated one by one" in caplog.text
    assert_same_run(run(SHORT), expected, personal=False)
    assert "Some steps are not replayed" in caplog.text


@pytest.mark.parametrize("make", [lstm, PROBLEMS[2]])
def test_they_are_divided_by_label_and_a_resume_notices_a_changed_sample(make):
    problem = make()
    problem.train = samples = list(itertools.chain(*problem.train.values()))
    problem.register()
    labels = [int(sample[1] if make is lstm else sample.y) for sample in samples]
    held = {}

    @easyfl_ext.register_client
    class Noting(BaseClient):
        def post_train(self):
            held[self.cid] = [int(label) for _, y in self.train_loader for label in y]

    split = {"split_type": "class", "num_of_clients": 3, "class_per_client": 1, "min_size": 1}
    result = run(SHORT, data=split)
    assert sorted(held.values()) == [[label] * labels.count(label) for label in range(3)]
    (samples[1][0] if make is lstm else samples[1].x)[0] += 1
    with pytest.raises(EasyFLError, match="has changed"):
        easyfl_ext.resume(result.run_dir, ["server.rounds=3"])


def test_a_metric_of_ones_own_gets_the_whole_set_however_its_batches_were_padded():
    def median(output, target):
        return output[target != -100].median()

    problem = transformer().register()
    easyfl_ext.register_task("tags", TOKENS.loss, {"median": median}, kind="tokens")
    result = run({**SHORT, "server.batch_size": 2, "client.tasks": ["tags"]})
    expected = median(*problem.plain(result.model, pad_dicts(problem.test)))
    assert result.metrics["test/median"] == pytest.approx(expected.item(), abs=1e-5)


def register(pack, model, **keywords):
    """The usual problem, with each sample as `pack` makes it of x and y."""
    data = {cid: list(map(pack, own["x"], own["y"])) for cid, own in client_data().items()}
    easyfl_ext.register_dataset(data, data["c"], **keywords)
    easyfl_ext.register_model(seeded_model(type("Model", (Net,), {"forward": model})))


@functools.cache
def usual(**settings):
    register(lambda x, y: (x, y), Net.forward)
    return run(SHORT, **settings)


def halves(x):
    return {"right": x[2:], "left": x[:2]}


def joined(self, left, right):
    return Net.forward(self, torch.cat([left, right], 1))


@dataclasses.dataclass
class Box:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device):
        return Box(self.x.to(device), self.y.to(device))


def boxed(boxes):
    return Box(torch.stack([box.x for box in boxes]), torch.stack([box.y for box in boxes]))


Output = collections.namedtuple("Output", "features logits")
FORMS = {
    "keywords": (lambda x, y: {**halves(x), "id": "text", "tag": y}, joined, {"target": "tag"}),
    "a pair's keywords": (lambda x, y: (halves(x), y), joined, {}),
    "any keywords": (lambda x, y: {**halves(x), "labels": y}, lambda self, **given: joined(self, **given), {}),
    "arguments": (lambda x, y: (x[:2], y, x[2:]), joined, {"target": 1}),
    "one dict": (lambda x, y: (halves(x), y), lambda self, x: joined(self, **x), {}),
    "one dict named x": (lambda x, y: ({"x": x}, y), lambda self, x, more=None: Net.forward(self, x["x"]), {}),
    "one tuple": (lambda x, y: ((x[:2], x[2:]), y), lambda self, x, more=None: joined(self, *x), {}),
    "an object": (Box, lambda self, box: Net.forward(self, box.x), {"collate_fn": boxed}),
    "an object's attributes": (Box, Net.forward, {"collate_fn": boxed}),
    "a tuple out": (lambda x, y: (x, y), lambda self, x: (x.sum(), Net.forward(self, x)), {}),
    "a dict out": (lambda x, y: (x, y), lambda self, x: {"x": x, "logits": Net.forward(self, x)}, {}),
    "logits in training": (
        lambda x, y: (x, y),
        lambda self, x: Output(x[:, :3], Net.forward(self, x)) if self.training else Net.forward(self, x),
        {},
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_of_samples_and_outputs_changes_no_figure(form):
    expected = usual()
    register(*form[:2], **form[2])
    assert_same_run(run(SHORT), expected, personal=False)


@pytest.mark.slow
def test_keywords_of_one_shape_are_stacked_and_replayed(monkeypatch, caplog):
    settings, expected = {**SHORT, "execution.batched": True}, usual()
    register(lambda x, y: (halves(x), y), joined)
    cpu_graphs.use_streams(monkeypatch)
    caplog.clear()
    assert_close(run(settings), expected)
    assert "ordinary path" not in caplog.text and "not replayed" not in caplog.text


def smoothed(output, target):
    return functional.cross_entropy(output, target, label_smoothing=0.3)


def with_loss(self, x, labels=None):
    logits = Net.forward(self, x)
    return {"logits": logits, "loss": None if labels is None else smoothed(logits, labels)}


OWN_LOSSES = {
    "named by the data": (with_loss, "labels", {}),
    "named by the config": (with_loss, None, {"client.model_loss": True}),
    "in a tuple": (lambda self, x, y: tuple(with_loss(self, x, y).values()), None, {}),
    "of a whole dict": (lambda self, batch: with_loss(self, batch.get("x"), batch["labels"]), "labels", {}),
    "alone": (lambda self, x, y: with_loss(self, x, y)["loss"], None, {}),
}


@pytest.mark.wide
@pytest.mark.parametrize("form", OWN_LOSSES)
def test_a_models_own_loss_is_trained_on_and_reported(form):
    model, target, settings = OWN_LOSSES[form]
    easyfl_ext.register_task("smoothed", smoothed)
    expected = usual(**{"client.tasks": ("smoothed",)})
    register((lambda x, y: {"x": x, "labels": y}) if target else (lambda x, y: (x, y)), model, target=target)
    result = run({**SHORT, **settings})
    assert_identical(result, expected)
    assert result.metrics["test/loss"] == pytest.approx(expected.metrics["test/loss"])
    assert ("test/accuracy" in result.metrics) == (form != "alone")


@pytest.mark.parametrize(("target", "settings"), [(None, {}), ("labels", {"client.model_loss": False})])
def test_a_model_that_can_do_without_the_target_gets_it_only_on_request(target, settings):
    expected = usual()
    register((lambda x, y: {"x": x, "labels": y}) if target else (lambda x, y: (x, y)), with_loss, target=target)
    assert_identical(run({**SHORT, **settings}), expected)


@pytest.mark.slow
def test_a_language_model_that_shifts_its_labels_is_measured_on_the_next_token():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=10, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    problem = transformer()
    problem.model = seeded_model(transformers.GPT2LMHeadModel, config=config)
    problem.register()
    result = run({**SHORT, "server.batch_size": 3}, metrics=["perplexity"])
    batch = pad_dicts(problem.test)
    output, labels = result.model.eval()(**batch), batch["labels"][:, 1:]
    right = (output.logits[:, :-1].argmax(2) == labels)[labels != -100]
    expected = {"loss": output.loss, "perplexity": output.loss.exp(), "accuracy": 100 * right.float().mean()}
    for name, value in expected.items():
        assert result.metrics[f"test/{name}"] == pytest.approx(value.item(), rel=1e-5)


@pytest.mark.slow
def test_mas_looks_ahead_and_splits_on_keywords():
    class Tasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(4, 5)
            self.decoders = nn.ModuleDict({task: nn.Linear(5, 3) for task in ("one", "two")})

        def forward(self, x):
            return {task: decoder(self.encoder(x)) for task, decoder in self.decoders.items()}

    class Halves(Tasks):
        def forward(self, left, right):
            return super().forward(torch.cat([left, right], 1))

    def train(pack, model):
        register(lambda x, y: (pack(x), {"one": y, "two": 2 - y}), Net.forward)
        easyfl_ext.register_model(seeded_model(model))
        settings = {"client.lookahead": "y", "client.lookahead_step": 1, "mas.splits": 2, "mas.merge_rounds": 1}
        return run({**SHORT, **settings}, algorithm="mas")

    result = train(halves, Halves)
    assert len(result.summary["groups"]) == 2
    assert_same_run(result, train(lambda x: x, Tasks), personal=False)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def test_an_iterable_data_set_gives_the_run_of_its_list():
    expected = usual()
    easyfl_ext.register_model(seeded_model())
    data = {cid: Stream(list(zip(own["x"], own["y"], strict=True))) for cid, own in client_data().items()}
    easyfl_ext.register_dataset(data, data["c"])
    assert_same_run(run(SHORT), expected, personal=False)


def test_a_clients_own_loader_may_pad_and_lists_may_be_ragged():
    def pad(samples):
        return pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])

    class Padding(BaseClient):
        def load_loader(self, conf):
            return DataLoader(self.train_data.loader(1, self.cid).dataset, 9, collate_fn=pad)

    x, y = [torch.arange(1, length) for length in range(3, 9)], [0, 1, 2] * 2
    easyfl_ext.register_model(seeded_model(nn.EmbeddingBag, num_embeddings=9, embedding_dim=3))
    easyfl_ext.register_dataset({"a": {"x": x, "y": y}}, None, collate_fn=pad)
    expected = run({**SHORT, "client.batch_size": 9})
    easyfl_ext.register_client(Padding)
    easyfl_ext.register_dataset({"a": list(zip(x, y, strict=True))}, None)
    assert_close(run(SHORT), expected)


def test_a_clients_own_loader_and_loss_may_use_an_object_as_it_is():
    class Own(BaseClient):
        def load_loader(self, conf):
            return DataLoader(self.train_data.loader(1, self.cid).dataset, 20, collate_fn=boxed)

        def compute_loss(self, box):
            return functional.cross_entropy(self.model(box.x), box.y)

    expected = usual(**{"client.batch_size": 20})
    register(Box, Net.forward, collate_fn=boxed)
    easyfl_ext.register_client(Own)
    result = run(SHORT)
    assert_close(result, expected)
    assert result.history[-1]["train/loss"] == pytest.approx(expected.history[-1]["train/loss"])


ROW = torch.ones(4)
REFUSALS = {
    r"forward\(x\) was given \{right: \(3, 2\)": (
        [(halves(ROW), 0)] * 2,
        {},
    ),
    "differ in length.*collate_fn": ([(ROW, 0)] * 5 + [(ROW[:3], 0)], {}),
    "collate_fn fails on a list of 3 samples, each a tuple of 2: TypeError": ([(ROW, 0)], {"collate_fn": torch.stack}),
    r"target is 'tag'.*keys \['x', 'y'\]": ([{"x": ROW, "y": 0}], {"target": "tag"}),
    "collate_fn returns is a Tensor": ([ROW], {"collate_fn": torch.stack}),
    "must be tensors": ([(ROW, 0)], {"collate_fn": lambda samples: (ROW, [0] * len(samples))}),
    "has not ended": (Stream(itertools.repeat((ROW, 0))), {}),
    "read only once": (iter([(ROW, 0)]), {}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused_before_training(message, monkeypatch):
    monkeypatch.setattr("easyfl_ext.datasets.user_data.MOST_STREAMED", 10)
    samples, keywords = REFUSALS[message]
    easyfl_ext.register_dataset({"a": samples}, None, **keywords)
    easyfl_ext.register_model(Net)
    with pytest.raises(DataError, match=message):
        run()
    assert not Path("runs").exists()


def test_a_loss_that_the_model_does_not_return_is_refused():
    with pytest.raises(ConfigError, match="returns no `loss`"):
        usual(**{"client.model_loss": True})
