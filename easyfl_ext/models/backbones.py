"""A pretrained image encoder of timm or transformers under a new linear head: trained whole, with LoRA, or frozen."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.config.environment import set_variables
from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.datasets.hub import NO_KERNELS, Pretrained
from easyfl_ext.errors import ConfigError, DataError, first_line, import_extra, suggest
from easyfl_ext.models.comparison import disagreement
from easyfl_ext.models.lora import lora_config, merged_copy, with_lora
from easyfl_ext.registry import register_model
from easyfl_ext.torch_internals import BatchNorm

Preprocessing = Callable[[Tensor], Tensor]


class Backbone(nn.Module, ABC):
    """`head(encoder(images))`. Images are grey or RGB, of any size, as bytes or with values from 0 to 1.

    Args:
        spec: the data's images and classes.
        name: a hub name, or a folder with a copy.
        lora: options of `peft.LoraConfig`, or true for its defaults.
        freeze: true for the whole encoder, or the names of some of its parts.
        revision: the hub's branch, tag or commit.
        image_size: for timm, the side to which images are resized, in place of the model's usual one.
        preprocess: false where the data has been resized and normalised already.
        cache_features: whether a frozen encoder sees each image only once. By default, where nothing may augment it.
    """

    def __init__(
        self,
        spec: DataSpec,
        name: str = "",
        lora: object = None,
        freeze: bool | str | list[str] = False,
        revision: str | None = None,
        image_size: int | None = None,
        preprocess: bool = True,
        cache_features: bool | None = None,
    ) -> None:
        super().__init__()
        shape = spec.input_shape
        if spec.is_multi_task or len(spec.outputs[""]) != 1 or len(shape) < 2 or shape[:-2] not in ((), (1,), (3,)):
            raise ConfigError(
                f"A pretrained backbone takes images of shape (1 or 3, height, width), with one target each. The data "
                f"has inputs of shape {shape} and outputs of {spec.outputs}. Use other data, or register a model."
            )
        self._spec, self._source, self._size = spec, self._find(str(name), revision), image_size
        #: A run stores this in place of the frozen weights.
        self.pretrained = {"name": self._source.name, "revision": self._source.revision}
        self.has_lora, self.cache_features = lora is not None and lora is not False, cache_features
        network = self._load(self._source, 0)
        preprocessing = self._preprocessing(network) if preprocess else None
        if self.has_lora and freeze:
            raise ConfigError("model_args.lora freezes all the pretrained weights already. Drop model_args.freeze.")
        if self.has_lora:
            network = with_lora(network, lora_config(network, lora, None, ()), self._source.revision)
        elif freeze:
            _freeze(network, [""] if freeze is True else freeze if isinstance(freeze, list) else [str(freeze)])
        _fix_frozen_norms(network)
        self.encoder = Encoder(network, preprocessing)
        if cache_features and not self.encoder.is_frozen:
            raise ConfigError("An encoder that trains has no features to keep. Set model_args.freeze=true.")
        with torch.no_grad():
            self.head = nn.Linear(self.encoder.eval()(torch.zeros(1, *shape)).shape[1], spec.num_classes)
        self.train()

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.head(self.encoder(pixel_values))

    def check_images(self, images: Tensor) -> None:
        """Refuse what has been normalised already, as that would be done twice.

        Args:
            images: a few of the data's.
        """
        # A resize overshoots a little.
        if self.encoder.preprocess and images.is_floating_point() and (images - 0.5).abs().max() > 1:
            raise DataError(
                f"The model takes images from 0 to 1, or bytes, and these run from {images.min():.3g} to "
                f"{images.max():.3g}. If they are resized and normalised for it, set model_args.preprocess=false."
            )

    @torch.no_grad()
    def export_to(self, folder: Path, merged: bool) -> None:
        """Write a whole classifier that its library loads.

        Args:
            folder: an empty one.
            merged: not read, as LoRA's factors are always added in.
        """
        network: Any = self.encoder.network
        weights = (merged_copy(network) if self.has_lora else network).state_dict()
        whole = self._load(self._source, self._spec.num_classes)
        new = [own for name, own in whole.named_parameters() if name not in weights]
        for parameter, trained in zip(new, self.head.parameters(), strict=False):
            parameter.copy_(trained.view_as(parameter))
        whole.load_state_dict(weights, strict=False)
        self._save(whole, folder, list(map(str, self._spec.extra.get("classes") or range(self._spec.num_classes))))
        written = Encoder(self._load(Pretrained(str(folder)), self._spec.num_classes), self.encoder.preprocess)
        images = torch.rand(2, *self._spec.input_shape)
        if fault := disagreement(written.eval()(images), self.eval()(images)):
            raise ConfigError(f"Loaded again, the export is not the run's model: {fault}. Use load_model instead.")

    def _find(self, name: str, revision: str | None) -> Pretrained:
        return Pretrained.find(name, revision, example="facebook/dinov2-small")

    @abstractmethod
    def _load(self, source: Pretrained, classes: int) -> Any:
        """The library's classifier. With no classes, it gives the features."""

    @abstractmethod
    def _preprocessing(self, network: nn.Module) -> Preprocessing:
        """Resizes and normalises images as the network was trained."""

    @abstractmethod
    def _save(self, network: Any, folder: Path, classes: list[str]) -> None: ...


@register_model(name="timm")
class TimmBackbone(Backbone):
    """`name` may also be timm's own, such as resnet18."""

    def _find(self, name: str, revision: str | None) -> Pretrained:
        timm = import_extra("timm", "vision")
        if not Path(name).expanduser().exists() and "/" not in name and timm.is_model(name):
            name = timm.get_pretrained_cfg(name).hf_hub_id or name
        return Pretrained.find(name, revision, example="timm/resnet18.a1_in1k")

    def _load(self, source: Pretrained, classes: int) -> Any:
        timm = import_extra("timm", "vision")
        place = f"hf-hub:{source.name}@{source.revision}" if source.revision else f"local-dir:{source.name}"
        try:
            network = timm.create_model(place, pretrained=True, num_classes=classes)
        except Exception as error:  # Each file format has its own kind.
            raise ConfigError(
                f"timm cannot load '{source.name}': {type(error).__name__}: {first_line(error)[:300].rstrip('.')}. "
                "Check that its files are whole. For a model of transformers, set model=hf."
            ) from None
        if self._size:
            network.pretrained_cfg["input_size"] = (3, self._size, self._size)
        return network

    def _preprocessing(self, network: nn.Module) -> Preprocessing:
        data = import_extra("timm.data", "vision")
        return data.create_transform(**data.resolve_model_data_config(network))

    def _save(self, network: Any, folder: Path, classes: list[str]) -> None:
        save = import_extra("timm.models", "vision").save_for_hf
        save(network, str(folder), {"label_names": classes}, safe_serialization=True)


class TransformersBackbone(Backbone):
    """`model: hf` on images."""

    def _load(self, source: Pretrained, classes: int) -> Any:
        config = source.load("AutoConfig", num_labels=classes or 2)
        if type(config) in import_extra("transformers", "vision").MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            options = {"dtype": torch.float32, "ignore_mismatched_sizes": True}
            network = source.model("AutoModelForImageClassification", config, **options)
            if hasattr(network, "classifier"):
                network.classifier = network.classifier if classes else nn.Identity()
                return network
        raise ConfigError(
            f"The data has images, and model=hf cannot classify those with '{source.name}', a {config.model_type} "
            "model. For one of timm, set model=timm. Else wrap it in a module of your own, and use register_model."
        )

    def _preprocessing(self, network: nn.Module) -> Preprocessing:
        if self._size:
            raise ConfigError("model_args.image_size is for model=timm. Here the image processor sets it. Drop it.")
        try:
            return partial(_processed, self._source.load("AutoImageProcessor"))
        except ConfigError:
            raise ConfigError(
                f"'{self._source.name}' has no image processor that loads. Save one beside it, or resize and "
                "normalise the images yourself and set model_args.preprocess=false."
            ) from None

    def _save(self, network: Any, folder: Path, classes: list[str]) -> None:
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {label: index for index, label in enumerate(classes)}
        network.save_pretrained(folder)
        if self.encoder.preprocess:
            self._source.load("AutoImageProcessor").save_pretrained(folder)


def _processed(processor: Callable[..., Any], images: Tensor) -> Tensor:
    return processor(255 * images, input_data_format="channels_first", return_tensors="pt")["pixel_values"]


class Encoder(nn.Module):
    """Gives the features of images. Features that it gave earlier pass through, so a run may keep them."""

    def __init__(self, network: nn.Module, preprocess: Preprocessing | None) -> None:
        super().__init__()
        self.network, self.preprocess = network, preprocess

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def train(self, mode: bool = True) -> "Encoder":
        """A frozen encoder has no dropout, so that an image always has the same features."""
        return super().train(mode and not self.is_frozen)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim > 2:
            return self._features(images if images.is_floating_point() else images / 255)
        if not self.is_frozen:
            raise ConfigError(
                "The encoder was unfrozen after its features were kept. Set model_args.cache_features=false."
            )
        return images

    @set_variables(NO_KERNELS)
    def _features(self, images: Tensor) -> Tensor:
        images = (images if images.ndim == 4 else images[:, None]).expand(-1, 3, -1, -1)
        output = self.network(self.preprocess(images) if self.preprocess else images)
        return (output if isinstance(output, Tensor) else output.logits).flatten(1)


class FrozenNorm(nn.Module):
    """BatchNorm as in evaluation. Its statistics are frozen parameters, which a run neither sends nor stores."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        self.running_mean = nn.Parameter(norm.running_mean, requires_grad=False)
        self.running_var = nn.Parameter(norm.running_var, requires_grad=False)
        # timm puts an activation inside some of its norms.
        self.act = getattr(norm, "act", nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return self.act(functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps))


def _freeze(network: nn.Module, names: list[str]) -> None:
    parts = dict(network.named_modules())
    for name in map(str, names):
        if name not in parts:
            raise ConfigError(
                f"model_args.freeze names '{name}', which is no part of the model. {suggest(name, parts)}"
            )
        parts[name].requires_grad_(False)


def _fix_frozen_norms(network: nn.Module) -> None:
    for module in list(network.modules()):
        for name, norm in module.named_children():
            # One without weights goes with the module that it is in.
            weights = list(norm.parameters()) or module.parameters()
            if isinstance(norm, BatchNorm) and norm.track_running_stats and not any(w.requires_grad for w in weights):
                setattr(module, name, FrozenNorm(norm))
