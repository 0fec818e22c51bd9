"""A run recognises all of its data, and a report keeps runs on different data apart."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset

import easyfl_ext
from easyfl_ext import DataError, FederatedTensorDataset
from easyfl_ext.datasets import contents, file_digest
from easyfl_ext.datasets.contents import contents_of
from easyfl_ext.datasets.digest import Digest
from easyfl_ext.datasets.user_data import as_bundle
from easyfl_ext.planning import fingerprint
from easyfl_ext.version import begun_in
from tests.datasets.readers.test_taskonomy_data import load, write_numbered
from tests.support import client_data, register_problem, run

ONE_ROUND = {"server.rounds": 1, "execution.batched": False}
VALUES = torch.randn(700, 300, generator=torch.Generator().manual_seed(0))


def summary(array):
    digest = Digest()
    digest.add_array(array)
    return digest.summary()


@given(st.integers(0, VALUES.numel() - 2), st.sampled_from(["nudge", "nan", "inf", "swap"]))
def test_a_change_to_any_one_value_shows(place, change):
    edited = VALUES.clone().view(-1)
    if change == "swap":
        edited[[place, -1]] = edited[[-1, place]]
    else:
        edited[place] += {"nudge": 0.01, "nan": torch.nan, "inf": torch.inf}[change]
    before, after = summary(VALUES), summary(edited.view_as(VALUES))
    assert before.exact != after.exact
    assert change == "swap" or not before.is_close(after)


def test_layout_does_not_count_and_rounding_is_close():
    assert summary(VALUES) == summary(VALUES.T.contiguous().T) == summary(np.asfortranarray(VALUES.double().numpy()))
    rounded = summary(torch.nextafter(VALUES, VALUES.flip(0)))
    assert rounded.exact != summary(VALUES).exact and rounded.is_close(summary(VALUES))
    assert summary(VALUES.to_sparse()) != summary((2 * VALUES).to_sparse())


class Holding(Dataset):
    transient = ("reads",)

    def __init__(self, x, y):
        self.columns, self.cache, self.reads = {"x": x.numpy(), "y": y.tolist()}, [None] * len(x), torch.zeros(1)

    def __len__(self):
        return len(self.cache)

    def __getitem__(self, row):
        self.reads += 1
        self.cache[row] = self.cache[row] or (self.columns["x"][row], self.columns["y"][row])
        return self.cache[row]


def hiding(x, y):
    class Hiding(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return x[row], y[row]

    return Hiding()


FORMS = {
    "tensors": lambda x, y: {"x": x, "y": y},
    "by client": lambda x, y: {"a": {"x": x[:9], "y": y[:9]}, "b": {"x": x[9:], "y": y[9:]}},
    "transformed": lambda x, y: FederatedTensorDataset({"x": x, "y": y}, transform=torch.tanh),
    "subsets": lambda x, y: {cid: Subset(TensorDataset(x, y), range(cid, len(x), 2)) for cid in (0, 1)},
    "pairs": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "attributes": Holding,
    "closure": hiding,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_resume_notices_one_changed_sample_in_any_split(form):
    register_problem()
    x, y = client_data({"all": 1100})["all"].values()

    def register(changed=None, target=False):
        splits = {name: (x[:size].clone(), y[:size].clone()) for name, size in (("train", 1100), ("test", 40))}
        splits["val"] = x[:30].clone(), y[:30].clone()
        if changed:
            splits[changed][target][-3] = (splits[changed][target][-3] + 1) % 3
        easyfl_ext.register_dataset(**{name: FORMS[form](*parts) for name, parts in splits.items()})

    register()
    folder = run({**ONE_ROUND, "client.batch_size": 512}).run_dir
    assert easyfl_ext.open_run(folder).clients
    for split, target in [("train", False), ("train", True), ("test", False), ("val", True)]:
        register(split, target)
        with pytest.raises(DataError, match=f"started on: '{split}|with other labels"):
            easyfl_ext.resume(folder, ["server.rounds=2"])
    register()
    assert easyfl_ext.open_run(folder).clients


def test_data_that_differs_in_rounding_resumes_with_a_warning(caplog):
    _, train = register_problem()
    folder = run(ONE_ROUND).run_dir
    test = client_data(dict.fromkeys(train, 5), seed=1)
    train["a"]["x"] = torch.nextafter(train["a"]["x"], torch.zeros(()))
    easyfl_ext.register_dataset(FederatedTensorDataset(train), FederatedTensorDataset(test))
    assert easyfl_ext.resume(folder, ["server.rounds=2"]).summary["rounds"] == 2
    assert "another machine's rounding" in caplog.text


def test_an_edited_partition_is_refused():
    register_problem()
    folder = run({**ONE_ROUND, "data.validation_split": 0.3}).run_dir
    plan = json.loads((folder / "partition.json").read_text())
    plan["train"]["c"][0], plan["val"]["c"][0] = plan["val"]["c"][0], plan["train"]["c"][0]
    (folder / "partition.json").write_text(json.dumps(plan))
    with pytest.raises(DataError, match=r"partition\.json"):
        easyfl_ext.resume(folder, ["server.rounds=2"])


def test_image_files_count_wherever_they_lie():
    for place in range(12):
        Path(f"images/{place % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (place, 0, 0)).save(f"images/{place % 2}/{place:02d}.png")
    data = {"dataset": "image_folder", "root": "images", "image_size": 4, "num_of_clients": 1, "min_size": 1}
    folder = run(ONE_ROUND, model="mlp", data=data).run_dir
    moved = {"data.root": str(Path(shutil.move("images", "moved")).absolute())}
    easyfl_ext.resume(folder, {**moved, "server.rounds": 2})
    # Neither changes a pixel.
    file = Path("moved/1/11.png").rename("moved/1/12.png")
    with pytest.raises(DataError, match="files' has changed"):
        easyfl_ext.resume(folder, ["server.rounds=3"])
    file.rename("moved/1/11.png").write_bytes(Path("moved/1/11.png").read_bytes() + b"\0")
    with pytest.raises(DataError, match="files' has changed"):
        easyfl_ext.resume(folder, ["server.rounds=3"])


def test_a_users_files_are_recognised_without_decoding_them_all():
    reads = []

    class Files(Dataset):
        def __init__(self):
            self.root, self.names = "files", [f"{place}.bin" for place in range(100)]

        def __len__(self):
            return 100

        def __getitem__(self, row):
            reads.append(row)
            return torch.zeros(2), 0

    Path("files").mkdir()
    for name in Files().names:
        Path("files", name).write_text("a")
    before = contents_of(as_bundle([Files()]))
    assert len(reads) < 20
    Path("files/77.bin").write_text("ab")
    assert not contents_of(as_bundle([Files()]))["train.names"].is_close(before["train.names"])
    Path("files/77.bin").write_text("b")
    assert has_changed(before, contents_of(as_bundle([Files()])))


def has_changed(before, after):
    return not fingerprint.is_same_source({"contents": before}, {"contents": after})


@pytest.mark.parametrize("name", ["x.npy", "x"])
def test_a_memory_mapped_array_counts_by_its_values(name):
    np.zeros((1000, 3), np.float32).tofile(name)

    def contents():
        mapped = Holding(VALUES[:0], torch.zeros(1000))
        mapped.columns["x"], mapped.cache = np.memmap(name, np.float32, "c", shape=(1000, 3)), [None] * 1000
        return contents_of(as_bundle([mapped]))

    before = contents()
    with begun_in(2):
        assert not has_changed(contents(), before)
    np.memmap(name, np.float32, "r+", shape=(1000, 3))[801] = 1
    assert has_changed(before, contents())


@pytest.mark.parametrize("has_boxes", [False, True])
def test_hidden_inputs_are_read_whole_up_to_a_limit(monkeypatch, has_boxes):
    monkeypatch.setattr(contents, "_TRIAL_SAMPLES", 10)
    x = VALUES[:100].clone()
    data = hiding(x, torch.zeros(100))
    data.boxes = torch.zeros(100, 4) if has_boxes else None
    before = contents_of(as_bundle([data]))
    x[77, 5] += 1
    assert has_changed(before, contents_of(as_bundle([data])))
    monkeypatch.setattr(contents, "MOST_SAMPLES", 99)
    with pytest.raises(DataError, match="digest="):
        contents_of(as_bundle([data]))
    with begun_in(2):
        assert contents_of(as_bundle([data])).items() < before.items()


def test_large_files_are_read_again_only_after_a_change(monkeypatch, tmp_path):
    file, reads, read = Path("a.bin"), [], file_digest._of_file
    file.write_text("a")
    plain, times = file_digest.digest_of_files(["a.bin"]), file.stat()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(file_digest, "LEAST_REMEMBERED", 0)
    monkeypatch.setattr(file_digest, "_of_file", lambda name: reads.append(name) or read(name))
    for settled, count in [(1000, 1), (-1000, 2), (-1000, 2)]:
        monkeypatch.setattr(file_digest, "SETTLED_SECONDS", settled)
        assert (file_digest.digest_of_files(["a.bin"]), len(reads)) == (plain, count)
    while file.stat().st_ctime_ns == times.st_ctime_ns:
        file.write_text("b")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert file_digest.digest_of_files(["a.bin"]) != plain


def test_augmentation_from_a_generator_of_its_own_is_no_change():
    class Noisy(Holding):
        def __getitem__(self, row):
            return self.columns["x"][row] + np.random.default_rng().random(), 0

    first, second = (contents_of(as_bundle([Noisy(VALUES, torch.zeros(700))])) for _ in range(2))
    assert first == second and "train.columns.x" in first


def report_rows():
    text = re.sub(" +", " ", easyfl_ext.report("runs", figures=False).text)
    return re.findall(r"^(.*) global (\d) ", text.partition("at the best round")[0], re.MULTILINE)


def test_a_report_averages_partitions_of_one_data_set_and_not_two_data_sets():
    register_problem()
    for seed, source in enumerate([0, 0, 1]):
        easyfl_ext.register_dataset(*(client_data({"all": 60}, source)["all"] for _ in range(2)))
        run({**ONE_ROUND, "data.num_of_clients": 4}, seed=seed, task_id=str(seed))
    assert report_rows() == [("fedavg 1", "2"), ("fedavg 2", "1")]


@pytest.mark.parametrize(
    "seed_of", [lambda conf: conf.seed, lambda conf: conf["seed"], lambda _: np.random.randint(99)]
)
def test_a_report_averages_data_that_is_drawn_from_the_seed(seed_of):
    register_problem()
    easyfl_ext.register_dataset(lambda conf: [client_data(seed=seed_of(conf))] * 2)
    for seed in range(2):
        run(ONE_ROUND, seed=seed)
    assert report_rows() == [("fedavg", "2")]


def test_a_report_keeps_registered_data_apart_from_the_default():
    settings = {**ONE_ROUND, "model": "mlp", "data.samples_per_client": 4, "data.image_size": 4}
    run(settings)
    easyfl_ext.register_dataset(lambda conf: [client_data(seed=conf.seed)] * 2)
    run(settings, seed=1)
    assert [seeds for _, seeds in report_rows()] == ["1", "1"]


def test_every_file_of_taskonomy_counts(tmp_path):
    write_numbered(tmp_path, points=12, views=1)
    before = contents_of(load(tmp_path, "d"))
    for file in tmp_path.rglob("*.png"):
        content = file.read_bytes()
        file.write_bytes(content[:-1] + b"\0")
        assert contents_of(load(tmp_path, "d")) != before
        file.write_bytes(content)
    assert contents_of(load(tmp_path, "d")) == before
