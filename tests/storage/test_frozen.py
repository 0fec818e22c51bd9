"""Frozen weights are held and stored once, are never sent, and may still be changed."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, StorageError, TrainingError
from easyfl_ext.torch_internals import address_of
from easyfl_ext.transport.pickled import Pickled
from easyfl_ext.weights.frozen import FrozenWeights, digest_of, shifted
from tests.coordinator.test_resume import interrupted
from tests.support import Net, assert_close, assert_identical, assert_same_run, register_problem, run, seeded_model
from tests.transport.over_bytes import use_bytes
from tests.transport.test_backends import python

WIDE = "encoder.0.wide"
WIDE_BYTES = 256 * 256 * 4


class Adapter(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.wide = nn.Parameter(torch.randn(256, 256), requires_grad=False)
        self.again = self.wide
        # As transformers marks what it has loaded.
        self.wide._is_hf_initialized = True

    def forward(self, x):
        return super().forward(x) + x @ self.again[:4, :4]


class Tuned(Net):
    def __init__(self, source=None):
        super().__init__()
        self.encoder.insert(0, Adapter())
        self.pretrained = source and {"name": source, "revision": "abc"}


class Keeping(BaseClient):
    def post_train(self):
        self.last, self.clone = self.model, copy.deepcopy(self.model)
        self.tensors = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def personalize(self):
        if hasattr(self, "clone"):
            assert_identical(self.clone, self.tensors)
            self.model = self.last


class Listing(BaseServer):
    keep_uploads = True

    def post_train(self):
        self.best = copy.deepcopy(self._model)


def factors(round_id, rank):
    generator = torch.Generator().manual_seed(round_id)
    return torch.randn(256, rank, generator=generator) / 8, torch.randn(rank, 256, generator=generator) / 8


class Shifting(BaseServer):
    def post_train(self):
        self.shift_frozen(WIDE, *factors(self._current_round, self.rank))

    rank = 2


class Outgrowing(Shifting):
    """Its second shift makes the factors larger than the weight."""

    rank = 80


def copies(folder):
    return round(sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / WIDE_BYTES)


def stopped_and_resumed(settings, after_rounds=3, meanwhile=lambda folder: None):
    folder = Path("runs/broken")
    interrupted(lambda: run(settings, task_id="broken", **{"checkpoint.every": 1}), after_rounds=after_rounds)
    meanwhile(folder)
    return easyfl_ext.resume(folder)


def test_one_memory_serves_the_users_model_the_server_every_upload_and_the_result():
    addresses = set()

    class Noting(Listing):
        transient = ("best",)

        def post_train(self):
            models = [self._model, *self.get_client_uploads()["model"].values()]
            addresses.update(address_of(model.get_parameter(WIDE)) for model in models)

    model, _ = register_problem(seeded_model(Tuned))
    easyfl_ext.register_server(Noting)
    result = run({"algorithm": "ditto", "checkpoint.every": 1, "server.save_model_every": 1})
    ends = model, result.model, result.client_model("a")
    assert addresses | {address_of(one.get_parameter(WIDE)) for one in ends} == {address_of(model.encoder[0].wide)}
    result.model.get_parameter(WIDE).data.zero_()
    assert model.encoder[0].wide.all()
    assert result.client_model("a").encoder[0].wide.all()


def test_a_numpy_view_of_the_users_weights_does_not_reach_into_the_run():
    model, _ = register_problem(seeded_model(Tuned))
    view = model.encoder[0].wide.numpy()
    result = run({"server.rounds": 1})
    view[:] = 0
    assert result.model.encoder[0].wide.all()


@pytest.mark.parametrize(
    "algorithm", ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ditto", "moon", "local"))]
)
def test_a_run_stores_frozen_weights_once(algorithm):
    register_problem(seeded_model(Tuned))
    easyfl_ext.register_algorithm("own", client=Keeping, server=Listing)

    def is_stored_once(folder):
        assert (copies(folder / "frozen"), copies(folder / "checkpoints")) == (1, 0)

    resumed = stopped_and_resumed({"algorithm": algorithm}, meanwhile=is_stored_once)
    assert_same_run(resumed, run(algorithm=algorithm))
    assert copies(resumed.run_dir / "checkpoints") == 0
    assert not (resumed.run_dir / "frozen").exists()
    Tuned().load_state_dict(safetensors.torch.load_file(resumed.run_dir / "model.safetensors"))


@pytest.mark.slow
def test_the_stored_weights_win_over_those_of_a_model_that_is_built_otherwise():
    register_problem(seeded_model(Tuned))
    easyfl_ext.register_client(Keeping)
    unbroken, short = run(), run({"server.rounds": 2})
    resumed = stopped_and_resumed({}, meanwhile=lambda folder: easyfl_ext.register_model(Tuned()))
    assert_same_run(resumed, unbroken)
    assert_same_run(easyfl_ext.resume(short.run_dir, {"server.rounds": 3}), unbroken)
    assert_identical(easyfl_ext.load_model(short.run_dir), unbroken)


def test_a_lost_model_file_is_restored_only_with_the_very_same_frozen_weights(caplog):
    model, _ = register_problem(seeded_model(Tuned))
    result = run({"server.rounds": 1})
    (result.run_dir / "model.safetensors").unlink()
    easyfl_ext.register_model(Tuned())
    with pytest.raises(StorageError, match="frozen weights is whole in neither"):
        easyfl_ext.resume(result.run_dir, {"server.rounds": 2})
    assert "cannot be restored" in caplog.text
    easyfl_ext.register_model(model)
    assert_identical(easyfl_ext.resume(result.run_dir), result)


def test_a_pretrained_model_is_named_and_other_weights_are_refused():
    class FreezingMore(BaseServer):
        @classmethod
        def check_setup(cls, model, conf):
            model.head.requires_grad_(False)

    register_problem(seeded_model(Tuned, source="some/model"))
    easyfl_ext.register_server(FreezingMore)
    result, unbroken = run({"server.rounds": 2}), run()
    named = json.loads((result.run_dir / "run.json").read_text())["pretrained"]
    assert (named["name"], named["revision"], len(named["digest"])) == ("some/model", "abc", 64)
    assert copies(result.run_dir) == 0
    assert easyfl_ext.evaluate(result.run_dir) == result.metrics

    other = seeded_model(Tuned, source="some/model")
    other.encoder[0].wide.data[-1, -1] += 1
    easyfl_ext.register_model(other)
    for attempt in (easyfl_ext.load_model, lambda folder: easyfl_ext.resume(folder, {"server.rounds": 3})):
        with pytest.raises(ConfigError, match="It began from some/model at revision abc"):
            attempt(result.run_dir)

    # The head is frozen by the algorithm, so it is stored.
    other = seeded_model(Tuned, source="some/model")
    other.head.reset_parameters()
    easyfl_ext.register_model(other)
    (result.run_dir / "model.safetensors").unlink()
    assert_identical(easyfl_ext.resume(result.run_dir), result)
    assert_same_run(easyfl_ext.resume(result.run_dir, {"server.rounds": 3}), unbroken)


CHANGES = {
    "write": lambda model: model.encoder[0].wide.data.mul_(0.5),
    "write through numpy": lambda model: model.encoder[0].wide.numpy().__imul__(0.5),
    "unfreeze": lambda model: model.requires_grad_(True),
    "freeze": lambda model: model.head.requires_grad_(False),
}


@pytest.mark.slow
@pytest.mark.parametrize(("change", "source"), [*((change, None) for change in CHANGES), ("write", "some/model")])
def test_what_a_server_does_to_frozen_weights_reaches_clients_and_survives_a_resume(change, source, monkeypatch):
    class Changing(BaseServer):
        def pre_train(self):
            if self._current_round == 1:
                CHANGES[change](self._model)
            self.track("expected", self._model.encoder[0].wide)

    class Seeing(Keeping):
        def pre_train(self):
            self.track("seen", self.model.encoder[0].wide)

    model, _ = register_problem(seeded_model(Tuned, source=source))
    before = copy.deepcopy(model)
    easyfl_ext.register_algorithm("own", client=Seeing, server=Changing)
    unbroken = run(algorithm="own")
    assert [row["seen"] for row in unbroken.history] == pytest.approx([row["expected"] for row in unbroken.history])
    assert_same_run(stopped_and_resumed({"algorithm": "own"}), unbroken)
    assert_identical(easyfl_ext.load_model(unbroken.run_dir), unbroken)
    use_bytes(monkeypatch)
    assert_same_run(run(algorithm="own"), unbroken, personal=False)
    assert_identical(model, before)


def test_ditto_keeps_a_frozen_weight_that_the_model_itself_moves():
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.steps = nn.Parameter(torch.zeros(1), requires_grad=False)

        def forward(self, x):
            self.steps.data += self.training
            return super().forward(x)

    register_problem(seeded_model(Counting))
    result = run({"client.local_steps": 2}, algorithm="ditto")
    assert (result.model.steps.item(), result.client_model("a").steps.item()) == (0, 3 * 2)


def test_a_client_keeps_its_own_change_to_a_frozen_weight():
    class Writing(Keeping):
        def pre_train(self):
            if self.cid == "b":
                self.model.encoder[0].wide.data[-1, -1] = 7

    register_problem(seeded_model(Tuned))
    easyfl_ext.register_client(Writing)
    stored = easyfl_ext.open_run(run({"server.rounds": 1}).run_dir)
    models = stored.client_model("b"), stored.client_model("c"), stored.model
    assert [bool(model.encoder[0].wide[-1, -1] == 7) for model in models] == [True, False, False]


@pytest.mark.parametrize("server", [Shifting, pytest.param(Outgrowing, marks=pytest.mark.slow)])
def test_a_shift_equals_a_direct_write_and_is_the_same_through_messages_and_a_resume(server, monkeypatch):
    class Direct(BaseServer):
        def post_train(self):
            left, right = factors(self._current_round, server.rank)
            self._model.get_parameter(WIDE).data += left @ right

    register_problem(seeded_model(Tuned, source="some/model"))
    easyfl_ext.register_server(Direct)
    direct = run()
    easyfl_ext.register_server(server)
    unbroken, resumed = run(), stopped_and_resumed({})
    assert_close(unbroken, direct)
    assert_same_run(resumed, unbroken)
    assert_identical(easyfl_ext.load_model(resumed.run_dir), unbroken)
    # The two checkpoints' weights, the later of which is also the model's.
    assert copies(resumed.run_dir) == (0 if server is Shifting else 2)
    transports = use_bytes(monkeypatch)
    assert_same_run(run(), unbroken, personal=False)
    assert round(max(map(len, transports[0].sent)) / WIDE_BYTES) == (0 if server is Shifting else 2)


def test_init_from_a_pretrained_run_takes_its_shifts_along():
    register_problem(seeded_model(Tuned, source="some/model"))
    easyfl_ext.register_algorithm("shifting", server=Shifting)
    first = run({"algorithm": "shifting", "server.rounds": 1})
    second = run({"init_from": str(first.run_dir), "server.rounds": 1})
    assert torch.equal(easyfl_ext.load_model(second.run_dir).encoder[0].wide, first.model.encoder[0].wide)


def test_a_client_downloads_the_shifts_that_it_missed_or_else_the_weight():
    class Choosing(Shifting):
        rank = 48

        def selection(self, clients, count):
            return [["a", "b"], ["a"], ["a", "b"], ["c"]][self._current_round]

    register_problem(seeded_model(Tuned))
    easyfl_ext.register_server(Choosing)
    history, shift = stopped_and_resumed({"server.rounds": 4}).history, 2 * 256 * 48 * 4
    assert [row["bytes/down"] - row["bytes/up"] for row in history] == [0, shift, 3 * shift, WIDE_BYTES]


@pytest.mark.slow
def test_a_damaged_factor_sends_a_resume_back_to_an_earlier_checkpoint(caplog):
    def damage(folder):
        (folder / "frozen" / f"{digest_of(factors(1, 2)[0])}.safetensors").write_bytes(b"lost")

    register_problem(seeded_model(Tuned, source="some/model"))
    easyfl_ext.register_server(Shifting)
    resumed = stopped_and_resumed({"server.rounds": 4}, 3, damage)
    assert "is damaged" in caplog.text
    shutil.rmtree(resumed.run_dir / "checkpoints")
    assert_identical(easyfl_ext.load_model(resumed.run_dir), run({"server.rounds": 4}))


@pytest.mark.parametrize(
    ("name", "left", "message"),
    [
        ("head.weight", torch.ones(256, 1), "no frozen weight 'head.weight'"),
        (WIDE, torch.ones(255, 1), r"left of \(255, 1\)"),
        (WIDE, torch.full((256, 1), torch.nan), "NaN"),
    ],
)
def test_a_shift_that_cannot_be_right_is_refused(name, left, message):
    class Wrong(BaseServer):
        def pre_run(self):
            self.shift_frozen(name, left, torch.ones(1, 256))

    register_problem(seeded_model(Tuned))
    easyfl_ext.register_server(Wrong)
    with pytest.raises(TrainingError, match=message):
        run()


def test_a_pickle_for_a_worker_holds_a_shifted_weights_factors_alone():
    model = seeded_model(Tuned)
    frozen, expected = FrozenWeights(model), shifted(model.encoder[0].wide.clone(), factors(0, 2))
    workers = Pickled.of(frozen).open()
    frozen.shift(model.encoder[0].wide, *factors(0, 2))
    pickled = Pickled.of(model, frozen=frozen)
    assert sum(map(len, pickled.buffers)) < WIDE_BYTES / 20
    adapter = pickled.open(workers).encoder[0]
    assert adapter.again is adapter.wide
    assert torch.equal(adapter.wide, expected)
    with pytest.raises(TrainingError, match="lacks one of the run's frozen weights"):
        pickled.open(FrozenWeights(Tuned()))


def check_workers(backend, monkeypatch):
    class Both(Listing, Shifting):
        def post_train(self):
            Shifting.post_train(self)

    register_problem(seeded_model(Tuned))
    easyfl_ext.register_algorithm("own", client=Keeping, server=Both)
    inline, sizes, pack, unpack = run(algorithm="own"), [], Pickled.of, Pickled.open

    def noted(pickled):
        sizes.append(sum(map(len, pickled.buffers)))
        return pickled

    monkeypatch.setattr(Pickled, "of", lambda *given, **named: noted(pack(*given, **named)))
    monkeypatch.setattr(Pickled, "open", lambda self, *given: unpack(noted(self), *given))
    assert_same_run(run({"execution.backend": backend, "execution.workers": 1}, algorithm="own"), inline)
    # The briefing alone.
    assert [size > WIDE_BYTES for size in sizes] == [True] + [False] * (len(sizes) - 1)


@pytest.mark.slow
def test_workers_give_the_same_bits_and_are_sent_no_frozen_weight(monkeypatch):
    check_workers("process", monkeypatch)


@pytest.mark.slow
def test_so_it_is_on_ray():
    pytest.importorskip("ray")
    python("-c", f"import pytest, {__name__} as own; own.check_workers('ray', pytest.MonkeyPatch())", isolated=True)
