"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100, pooled and held as bytes."""

from omegaconf import DictConfig
from torch.nn import functional

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.hub import names_pretrained
from easyfl_ext.datasets.memory import check_image_size
from easyfl_ext.datasets.pixels import ZERO_TO_ONE, CropAndFlip, Normalize
from easyfl_ext.datasets.readers.vision_files import Images, read_images
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.easyfl.arrays import ImageArrays
from easyfl_ext.easyfl.named_data import NamedDataset
from easyfl_ext.registry import register_dataset


@register_dataset(name="mnist")
def mnist(conf: DictConfig) -> DataBundle:
    """Handwritten digits (LeCun et al., 1998)."""
    return _build("mnist", conf, Normalize((0.1307,), (0.3081,)), padding=2, flip=False)


@register_dataset(name="fashion_mnist")
def fashion_mnist(conf: DictConfig) -> DataBundle:
    """Grey pictures of clothes (Xiao et al., 2017)."""
    return _build("fashion_mnist", conf, Normalize((0.2860,), (0.3530,)), padding=2)


@register_dataset(name="cifar10")
def cifar10(conf: DictConfig) -> DataBundle:
    """Small colour photographs in 10 classes (Krizhevsky, 2009)."""
    return _build("cifar10", conf, Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)), padding=4)


@register_dataset(name="cifar100")
def cifar100(conf: DictConfig) -> DataBundle:
    """Small colour photographs in 100 classes (Krizhevsky, 2009)."""
    normalize = Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
    return _build("cifar100", conf, normalize, padding=4, classes=100)


def _build(
    name: str, conf: DictConfig, normalize: Normalize, padding: int, flip: bool = True, classes: int = 10
) -> DataBundle:
    # EasyFL has the two CIFAR sets, and its programs read them as arrays.
    pool, dataset = (ImageArrays, NamedDataset) if name.startswith("cifar") else (TensorSamples, IndexedDataset)
    normalize = ZERO_TO_ONE if names_pretrained(conf) else normalize

    def as_samples(images: Images) -> TensorSamples:
        x, y = images
        if conf.data.image_size not in (None, x.shape[-1]):
            check_image_size(conf.data.image_size, len(x), x.shape[1])
            x = functional.interpolate(x, conf.data.image_size, mode="bilinear", antialias=True).contiguous()
        return pool(x, y, normalize)

    train, test = map(as_samples, read_images(name, conf.data.root))
    augment = CropAndFlip(padding, normalize.black, flip) if conf.data.augment else None
    return DataBundle(dataset(train, augment=augment), dataset(test), outputs={"": (classes,)})
