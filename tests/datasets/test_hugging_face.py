"""Hugging Face's data sets, against the same samples as tensors."""

import io

import pytest
import torch
from PIL import Image

import easyfl_ext
from easyfl_ext.errors import DataError
from tests.support import assert_identical, run

pytestmark = pytest.mark.slow
PIXELS = torch.randint(256, (30, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(30) % 3
MLP = {"model": "mlp", "server.rounds": 1, "server.clients_per_round": 3}


def as_png(pixels, size=8):
    Image.fromarray(pixels[0].numpy()).resize((size, size)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def images(form="pil"):
    import datasets

    data = datasets.Dataset.from_dict({"img": list(map(as_png, PIXELS)), "writer": ["w"] * 30, "kind": LABELS.tolist()})
    data = data.cast_column("kind", datasets.ClassLabel(names=["cat", "dog", "eel"]))
    data = data if form == "binary" else data.cast_column("img", datasets.Image(decode=form != "undecoded"))
    return data.with_format("torch") if form == "torch" else data


def tensors(rows):
    return {"x": PIXELS[rows] / 255, "y": LABELS[rows]}


def assert_holds(split, rows, cid=None):
    x, y = split.samples(cid).fetch(torch.arange(split.size(cid)))
    torch.testing.assert_close({"x": x, "y": y}, tensors(rows))


class Partitioner:
    """The public face of flwr-datasets' partitioners."""

    num_partitions, dataset = 3, None

    def is_dataset_assigned(self):
        return self.dataset is not None

    def load_partition(self, partition_id):
        return self.dataset.select(range(partition_id, 30, 3))


@pytest.mark.parametrize("form", ["pil", "binary", "undecoded", "torch"])
def test_the_splits_of_a_dict_are_splits(form):
    import datasets

    rows = {"train": range(18), "validation": range(18, 22), "test": range(22, 28), "unsupervised": range(28, 30)}
    easyfl_ext.register_dataset(datasets.DatasetDict({name: images(form).select(own) for name, own in rows.items()}))
    result = run(MLP | {"data.num_of_clients": 3, "data.min_size": 1})
    assert len(result.clients) == 3 and result.data.train.size() == 18
    assert result.data.extra["classes"] == ["cat", "dog", "eel"]
    assert_holds(result.data.test, slice(22, 28))
    assert_holds(result.data.val, slice(18, 22))


def test_a_partitioners_parts_are_the_clients():
    easyfl_ext.register_dataset(partitioner := Partitioner(), images())
    with pytest.raises(DataError, match="has no data"):
        run(MLP)
    partitioner.dataset = images()
    result = run(MLP)
    assert list(result.clients) == ["0", "1", "2"]
    assert_holds(result.data.train, slice(1, 30, 3), "1")
    assert easyfl_ext.resume(result.run_dir, {"server.rounds": 2}).summary["rounds"] == 2


def test_columns_of_numbers_and_a_transform_train_as_tensors_do():
    import datasets

    x, few = PIXELS.flatten(1) / 255, MLP | {"data.num_of_clients": 3}
    easyfl_ext.register_dataset({"x": x, "y": LABELS})
    expected = run(few)
    data = datasets.Dataset.from_dict({"x": x.tolist(), "note": ["n"] * 30, "label": LABELS.tolist()})
    for given in (data, data.with_transform(lambda rows: {"x": torch.tensor(rows["x"]), "label": rows["label"]})):
        easyfl_ext.register_dataset(given)
        assert_identical(run(few), expected)


def test_images_of_several_sizes_get_one():
    data = images("binary").map(lambda row, place: {"img": as_png(PIXELS[place], 8 + place)}, with_indices=True)
    easyfl_ext.register_dataset(data)
    result = run(MLP | {"data.num_of_clients": 3, "model_args.hidden": []})
    assert result.data.train.samples().fetch(torch.arange(1))[0].shape == (1, 1, 224, 224)


def test_what_is_unclear_is_refused():
    import datasets

    for data, target, words in (
        (datasets.DatasetDict(north=images(), south=images()), None, "has no 'train'.*dict"),
        ({"train": images(), "test": images()}, None, "named like splits"),
        (images().remove_columns("kind"), None, "Name the target"),
        (images().remove_columns("img"), None, "only inputs are texts"),
        (images("binary").map(lambda row: {"img": as_png(PIXELS[0].to(torch.uint16))}), None, "come out dark"),
        (images(), "writer", "class_encode_column"),
        (images("binary").map(lambda row: {"img": b"none"}), None, "is no image"),
    ):
        easyfl_ext.register_dataset(data, target=target)
        with pytest.raises(DataError, match=words):
            run(MLP)
