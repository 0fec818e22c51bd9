"""Every built-in metric equals scikit-learn's on the whole set, however that is cut into batches and clients."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Reply
from easyfl_ext.server.evaluation import combine
from easyfl_ext.tasks import SINGLE, Objective, Task, task_setup
from easyfl_ext.tasks.scores import SCORES
from easyfl_ext.tasks.task import KINDS
from easyfl_ext.training.evaluation import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
examples = settings(max_examples=10)
seeds = st.integers(0, 2**32)


def with_every_metric(kind, ignored=()):
    """The task's own metrics stay, and their twins for registered tasks come in upper case."""
    task = task_setup.passing_over(KINDS[kind], ignored) if kind != "regression" else KINDS[kind]
    names = [name.upper() if name in task.metrics else name for name, score in SCORES.items() if kind in score.kinds]
    return Objective(task_setup.with_metrics({SINGLE: task}, names))


def figures_when_cut(objective, output, target, rng):
    """Shuffled, dealt to clients, cut into batches of any size and sent through a pickle."""
    output, target, by_client = torch.as_tensor(output), torch.as_tensor(target), {}
    for cid, rows in enumerate(np.split(rng.permutation(len(target)), np.sort(rng.integers(len(target), size=2)))):
        batches = [(output[part], target[part]) for part in torch.as_tensor(rows).split(int(rng.integers(1, 12)))]
        if len(rows):
            by_client[str(cid)] = pickle.loads(pickle.dumps(evaluate(nn.Identity(), batches, objective, "cpu")))
    return combine(
        [Reply(cid, measured=measured) for cid, measured in by_client.items()], objective, "weighted"
    ).overall


def assert_figures(figures, expected, objective):
    assert {"loss", *objective.tasks[SINGLE].metrics} == expected.keys()
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)


def logits(rng, shape):
    """Few distinct rows, to make ties, and at times all within 0 and 1, where they look like probabilities."""
    distinct = rng.random((6, shape[-1])) if rng.random() < 0.3 else rng.normal(0, 2, (6, shape[-1]))
    return distinct.astype(np.float32)[rng.integers(6, size=shape[:-1])]


def mean(values):
    return np.mean(values) if values else math.nan


def by_counts(true, said, **arguments):
    functions = dict(precision=sk.precision_score, recall=sk.recall_score, f1=sk.f1_score, miou=sk.jaccard_score)  # noqa: C408
    return {name: score(true, said, average="macro", zero_division=0, **arguments) for name, score in functions.items()}


def slope(true, odds):
    if true.all() or odds[true].min() >= odds[~true].max() or odds[true].max() <= odds[~true].min():
        return math.nan
    return LogisticRegression(C=np.inf, solver="newton-cg", tol=1e-12).fit(odds[:, None], true).coef_[0, 0]


def by_ranks(columns):
    """Each is a class's rows and their log odds."""
    return {
        "calibration_slope": mean([slope(true, odds.astype(float)) for true, odds in columns if true.any()]),
        "auc": mean([sk.roc_auc_score(true, score) for true, score in columns if true.any() and not true.all()]),
        "average_precision": mean([sk.average_precision_score(true, score) for true, score in columns if true.any()]),
    }


def class_figures(scores, true):
    chances, classes = torch.as_tensor(scores).double().softmax(1).numpy(), range(scores.shape[1])
    said, table = scores.argmax(1), sk.multilabel_confusion_matrix(true, scores.argmax(1), labels=classes)
    counted = [1] if len(classes) == 2 else np.unique(true)
    rates = [[table[at, side, side] / (table[at, side].sum() or math.nan) for at in counted] for side in (0, 1)]
    return {
        "loss": sk.log_loss(true, chances, labels=classes),
        **dict.fromkeys(("accuracy", "ACCURACY"), 100 * sk.accuracy_score(true, said)),
        "balanced_accuracy": 100 * sk.balanced_accuracy_score(true, said),
        "brier": sk.brier_score_loss(true, chances, labels=classes),
        **{"specificity": np.mean(rates[0]), "sensitivity": np.mean(rates[1])},
        **by_counts(true, said),
        **by_ranks([(true == label, logit(chances[:, label])) for label in (classes if len(classes) > 2 else [1])]),
    }


def hide_some(labels, mark, rng):
    hidden = rng.random(labels.shape) < rng.choice([0, 0.5])
    hidden.flat[0] = False
    return np.where(hidden, mark, labels), ~hidden


@pytest.mark.parametrize("layout", ["samples", "pixels", "tokens"])
@examples
@given(seed=seeds, classes=st.sampled_from([2, 3, 8]), count=st.integers(1, 30), mark=st.sampled_from([-100, 255]))
def test_metrics_of_classes(layout, seed, classes, count, mark):
    rng, shape = np.random.default_rng(seed), (count, *{"samples": (), "pixels": (2, 3), "tokens": (3,)}[layout])
    scores = logits(rng, (*shape, classes))
    target, counts = hide_some(rng.integers(classes, size=shape), mark, rng)
    expected = class_figures(scores[counts], target[counts])
    expected["perplexity"], expected["top5"] = math.exp(expected["loss"]), 100.0
    if classes > 5:
        expected["top5"] *= sk.top_k_accuracy_score(target[counts], scores[counts], k=5, labels=range(classes))
    objective = with_every_metric("tokens" if layout == "tokens" else "classification", (mark,))
    if layout == "tokens":
        del expected["sensitivity"], expected["specificity"]
    output = scores if layout == "tokens" else np.moveaxis(scores, -1, 1)
    target = target.astype(np.uint8) if mark == 255 else target
    assert_figures(figures_when_cut(objective, output, target, rng), expected, objective)


@examples
@given(seed=seeds, count=st.integers(1, 30), dtype=st.sampled_from([np.float32, np.int64]))
def test_binary_metrics(seed, count, dtype):
    rng, objective = np.random.default_rng(seed), with_every_metric("binary")
    scores, (target, counts) = logits(rng, (count, 1)), hide_some(rng.integers(2, size=count), -100, rng)
    expected = class_figures(np.hstack([0 * scores, scores])[counts], target[counts])
    assert_figures(figures_when_cut(objective, scores, target.astype(dtype), rng), expected, objective)


@examples
@given(seed=seeds, count=st.integers(1, 30), labels=st.integers(2, 4))
def test_multilabel_metrics(seed, count, labels):
    rng, objective = np.random.default_rng(seed), with_every_metric("multilabel")
    scores, (target, counts) = logits(rng, (count, labels)), hide_some(rng.integers(2, size=(count, labels)), -100, rng)
    true, said = (target == 1), (scores > 0) & counts
    seen = np.flatnonzero((true | said).any(0))
    expected = {
        "loss": sk.log_loss(true[counts], 1 / (1 + np.exp(-scores[counts].astype(float))), labels=[False, True]),
        **dict.fromkeys(("accuracy", "ACCURACY"), 100 * (1 - sk.hamming_loss(true[counts], said[counts]))),
        "brier": sk.brier_score_loss(true[counts], expit(scores[counts].astype(float)), pos_label=True),
        **(by_counts(true, said, labels=seen) if len(seen) else dict.fromkeys(by_counts(true, said), math.nan)),
        **by_ranks([(true[counts[:, at], at], scores[counts[:, at], at]) for at in range(labels)]),
    }
    assert_figures(figures_when_cut(objective, scores, target.astype(np.float32), rng), expected, objective)


@examples
@given(seeds, st.integers(2, 30), st.integers(1, 3), st.sampled_from([(0, 1), (0, 1e-4), (1e5, 1)]))
def test_regression_metrics(seed, count, outputs, scale):
    rng, objective = np.random.default_rng(seed), with_every_metric("regression")
    scores, target = rng.normal(*scale, (2, count, outputs)).astype(np.float32)
    pair = target.astype(float), scores.astype(float)
    expected = {
        "loss": sk.mean_squared_error(*pair),
        **dict.fromkeys(("rmse", "RMSE"), math.sqrt(sk.mean_squared_error(*pair))),
        **dict.fromkeys(("mae", "MAE"), sk.mean_absolute_error(*pair)),
        "r2": sk.r2_score(*pair),
    }
    assert_figures(figures_when_cut(objective, scores, target, rng), expected, objective)


@pytest.mark.parametrize("pixels", [(), (2, 2)])
@examples
@given(seed=seeds, count=st.integers(1, 30))
def test_own_metrics_and_a_loss_with_class_weights(pixels, seed, count):
    from torchmetrics.classification import MulticlassF1Score

    def f1(output, target):
        assert output.ndim == target.ndim + 1 == 2 + len(pixels)
        return sk.f1_score(target.flatten(), output.argmax(1).flatten(), average="macro")

    rng, loss = np.random.default_rng(seed), nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5]), ignore_index=9)
    scores = logits(rng, (count, *pixels, 3))
    target, counts = hide_some(rng.integers(3, size=(count, *pixels)), 9, rng)
    output, target = torch.as_tensor(scores).movedim(-1, 1), torch.as_tensor(target)
    task = task_setup.with_known_kind(Task(loss, {"plain": f1, "object": MulticlassF1Score(3)}), target)
    objective = Objective({SINGLE: task_setup.passing_over(task, ())})
    whole = sk.f1_score(target[counts], scores[counts].argmax(1), average="macro")
    expected = {"loss": float(loss(output, target)), "plain": whole, "object": whole}
    assert_figures(figures_when_cut(objective, output, target, rng), expected, objective)


@pytest.mark.parametrize("kind", ["binary", "classification"])
def test_a_confident_models_scores_do_not_become_ties(kind):
    output = torch.tensor([[100.0], [200.0], [300.0], [400.0]])
    output = output if kind == "binary" else functional.pad(output, (1, 0))
    assert figures_when_cut(with_every_metric(kind), output, [0, 0, 1, 1], np.random.default_rng(0))["auc"] == 1


def test_outputs_that_are_nan_earn_nothing():
    output, objective = torch.full((4, 8), torch.nan), with_every_metric("classification")
    figures = figures_when_cut(objective, output, [1, 2, 1, 2], np.random.default_rng(0))
    assert (figures["top5"], math.isnan(figures["auc"]), math.isnan(figures["loss"])) == (0, True, True)


def test_an_ignored_class_that_is_predicted_is_no_class_of_a_macro_mean():
    output, objective = torch.eye(3)[[0, 1, 2, 1]], with_every_metric("classification", (0,))
    figures = figures_when_cut(objective, output, [1, 1, 2, 0], np.random.default_rng(0))
    assert figures["f1"] == pytest.approx(sk.f1_score([1, 1, 2], [0, 1, 2], labels=[1, 2], average="macro"))


@pytest.mark.parametrize("kind", ["classification", "tokens", "binary"])
def test_a_loss_passes_over_ignored_labels_under_vmap(kind):
    objective, generator = with_every_metric(kind, (255,)), torch.Generator().manual_seed(0)
    target = torch.tensor([[1, 255, 0, -100], [255, -100, 255, 255]])
    output = torch.randn(2, 4, 1 if kind == "binary" else 3, generator=generator)
    gradients, losses = torch.vmap(torch.func.grad_and_value(objective))(output, target)
    labelled = output[0, [0, 2]].requires_grad_()
    if kind == "binary":
        expected = functional.binary_cross_entropy_with_logits(labelled, torch.tensor([[1.0], [0.0]]))
    else:
        expected = functional.cross_entropy(labelled, torch.tensor([1, 0]))
    expected_gradients = torch.zeros_like(output)
    expected_gradients[0, [0, 2]] = torch.autograd.grad(expected, labelled)[0]
    torch.testing.assert_close((losses, gradients), (functional.pad(expected[None], (0, 1)), expected_gradients))


@pytest.mark.parametrize("kind", KINDS)
def test_measuring_a_batch_reads_no_tensor(kind):
    """A tensor on the meta device has no values to read."""
    is_index = kind in ("classification", "tokens")
    output = torch.empty(4, 8, device="meta")
    target = torch.empty(4, dtype=torch.long, device="meta") if is_index else output
    target = target[:, :2] if kind == "survival" else target
    measured = Metrics()
    with_every_metric(kind).measure(output, target, 4, measured)
    assert measured._sums["loss"][0].is_meta


@pytest.mark.parametrize("loss", [nn.BCELoss(), functional.binary_cross_entropy])
def test_the_outputs_that_bce_loss_takes_are_read_as_probabilities(loss):
    chances, target = torch.tensor([0.0, 0.1, 0.4, 0.3, 0.6, 0.8, 1.0]), torch.tensor([0.0, 0, 0, 1, 1, 0, 1])
    objective = Objective(task_setup.with_metrics({SINGLE: Task(loss, kind="binary")}, ["accuracy", "f1", "auc"]))
    figures = figures_when_cut(objective, chances, target, np.random.default_rng(0))
    assert figures["accuracy"] == pytest.approx(100 * sk.accuracy_score(target, chances > 0.5))
    assert figures["f1"] == pytest.approx(sk.f1_score(target, chances > 0.5, average="macro"))
    assert figures["auc"] == pytest.approx(sk.roc_auc_score(target, chances))
