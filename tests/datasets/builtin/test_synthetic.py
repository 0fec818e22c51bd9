import pickle
import tracemalloc

import pytest
import torch

from easyfl_ext.datasets.builtin.synthetic import synthetic
from easyfl_ext.errors import ConfigError, DataError
from tests.datasets.data_support import data_conf, read


def mixes(data):
    counts = torch.stack([read(data, cid)[1].bincount(minlength=10) for cid in data.users])
    return counts / counts.sum(1, keepdim=True)


def test_defaults():
    bundle = synthetic(data_conf())
    assert list(bundle.train.users) == [f"f000000{n}" for n in range(10)]
    x, y = read(bundle.train, "f0000003")
    assert (x.shape, x.dtype, y.dtype) == ((200, 1, 28, 28), torch.float32, torch.int64)
    assert read(bundle.test)[1].bincount().tolist() == [100] * 10
    assert (bundle.outputs, bundle.val) == ({"": (10,)}, None)


def test_a_clients_data_follows_from_the_seed_and_its_id_alone():
    def images(cid="f0000002", **keys):
        return read(pickle.loads(pickle.dumps(synthetic(data_conf(image_size=8, **keys)))).train, cid)[0]

    assert images().shape == (200, 1, 8, 8)
    assert torch.equal(images(), images(num_of_clients=5000))
    assert not torch.equal(images(), images(seed=1)) and not torch.equal(images(), images("f0000003"))


def test_the_task_can_be_learnt_but_not_perfectly():
    bundle = synthetic(data_conf())
    (x, y), (test_x, test_y) = read(bundle.train), read(bundle.test)
    means = torch.stack([x[y == label].mean(0).flatten() for label in range(10)])
    assert 0.85 < (torch.cdist(test_x.flatten(1), means).argmin(1) == test_y).float().mean() < 0.99


@pytest.mark.parametrize("split_type", ["dir", "quantity"])
def test_a_million_clients_cost_nothing(split_type):
    conf = data_conf(num_of_clients=1_000_000, split_type=split_type)
    tracemalloc.start()
    try:
        bundle = synthetic(conf)
        train = bundle.train
        assert (len(train.users), train.users[-1], train.users[1:3]) == (10**6, "f0999999", ["f0000001", "f0000002"])
        assert train.has_client("f0999999") and train.size("f0999998") + train.size("f0999999") == 400
        assert train.size(None) == len(train.samples(None)) == 200_000_000
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    last = train.samples(None).fetch(torch.tensor([199_999_999]))[0]
    torch.testing.assert_close(last[0], read(train, "f0999999")[0][-1])
    assert len(pickle.dumps(bundle)) < 50_000


@pytest.mark.parametrize("cid", ["f0000010", "f1", "f00000001", "f000000\u0661", 3])
def test_other_ids_are_not_clients(cid):
    train = synthetic(data_conf()).train
    assert not train.has_client(cid)
    with pytest.raises(DataError, match="no client"):
        train.samples(cid)


def test_everyones_samples_are_the_clients_in_turn():
    train = synthetic(data_conf(split_type="quantity", num_of_clients=7, samples_per_client=30)).train
    parts = [read(train, cid) for cid in train.users]
    sizes = [len(y) for _, y in parts]
    assert len(set(sizes)) > 3 and min(sizes) >= 10 and sum(sizes) == 210
    torch.testing.assert_close(read(train)[0], torch.cat([x for x, _ in parts]))
    assert torch.equal(train.samples(None).labels(), torch.cat([y for _, y in parts]))


def test_split_types_and_personal_test_sets():
    assert mixes(synthetic(data_conf(split_type="iid")).train).max() == pytest.approx(0.1)
    held = mixes(synthetic(data_conf(split_type="class", class_per_client=3, num_of_clients=4)).train) > 0
    assert held.sum(1).tolist() == [3] * 4 and held.any(0).all()
    skewed = synthetic(data_conf(alpha=0.1))
    assert mixes(skewed.train).amax(1).mean() > 0.5
    assert (mixes(skewed.train) - mixes(skewed.client_test)).abs().max() < 0.03


def test_shares_are_honoured_and_hold_other_samples():
    bundle = synthetic(data_conf(data_amount=0.5, train_test_split=0.8, validation_split=0.25))
    parts = [read(data, "f0000000")[0] for data in (bundle.train, bundle.client_test, bundle.val)]
    assert [len(part) for part in parts] == [60, 20, 20]
    assert len(torch.cat(parts).unique(dim=0)) == 100


@pytest.mark.parametrize("keys", [{"partition_file": "p.json"}, {"class_per_client": 11, "split_type": "class"}])
def test_keys_that_cannot_apply_are_refused(keys):
    with pytest.raises(ConfigError, match=next(iter(keys))):
        synthetic(data_conf(**keys))
