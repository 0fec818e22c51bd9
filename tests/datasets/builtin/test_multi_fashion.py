import pickle

import numpy as np
import pytest
from scipy import ndimage

from easyfl_ext.datasets.arrange import arrange
from easyfl_ext.datasets.builtin.multi_fashion import multi_fashion
from easyfl_ext.datasets.readers.vision_files import DEBIAN_FASHION_MNIST
from tests.datasets.data_support import data_conf, read, write_idx_set


def test_pictures_and_targets_are_made_of_the_right_items(tmp_path):
    written = write_idx_set(tmp_path, count=20)
    bundle = pickle.loads(pickle.dumps(multi_fashion(data_conf(root=tmp_path, num_of_clients=2, samples_per_client=5))))
    for data, (images, labels) in zip((bundle.train, bundle.test), written.values(), strict=True):
        label_of = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
        x, y = next(iter(data.loader(10)))
        assert list(y) == list(bundle.tasks) == ["left_class", "right_class", "left_image", "right_image", "edges"]
        for side, place in {"left": slice(0, 28), "right": slice(8, 36)}.items():
            canvases = (y[f"{side}_image"][:, 0] * 90).round().byte().numpy()
            items = canvases[:, place, place]
            assert [label_of[item.tobytes()] for item in items] == y[f"{side}_class"].tolist()
            assert canvases.sum() == items.sum()
        picture = np.maximum(y["left_image"].numpy(), y["right_image"].numpy())
        np.testing.assert_allclose(x + 0.85, picture, atol=1e-5)
        slopes = [ndimage.sobel(picture[0, 0], axis, mode="constant") for axis in (0, 1)]
        np.testing.assert_allclose(y["edges"][0, 0], np.hypot(*slopes) / 4, atol=1e-5)


@pytest.mark.parametrize("split_type", [None, "class"])
def test_there_are_sixteen_clients_under_any_split(tmp_path, split_type):
    write_idx_set(tmp_path, count=20)
    conf = data_conf(root=tmp_path, split_type=split_type)
    bundle, _ = arrange(multi_fashion(conf), conf, False)
    assert (len(bundle.train.users), bundle.train.size(), bundle.test.size()) == (16, 16 * 512, 2048)
    assert len(read(bundle.train, "f0000015")[1]["left_class"].unique()) == (2 if split_type else 10)


@pytest.mark.skipif(not DEBIAN_FASHION_MNIST.is_dir(), reason="needs Debian's package dataset-fashion-mnist")
def test_on_the_real_images_no_loss_is_negligible():
    bundle = multi_fashion(data_conf())
    x, y = read(bundle.train, "f0000000")
    for name, task in bundle.tasks.items():
        assert 0.5 < task.loss(x.new_zeros(len(x), *bundle.outputs[name]), y[name]) < 2.5
