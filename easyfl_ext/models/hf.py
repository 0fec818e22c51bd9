"""`model: hf`: a pretrained Hugging Face transformer that classifies texts or images, or continues texts."""

import copy
import logging
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from easyfl_ext.config.environment import set_variables
from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.datasets.hub import NO_KERNELS, Pretrained
from easyfl_ext.datasets.readers.text import EXTRA_KEY
from easyfl_ext.errors import ConfigError, import_extra, suggest
from easyfl_ext.models.backbones import TransformersBackbone
from easyfl_ext.models.comparison import disagreement
from easyfl_ext.models.factory import build_model
from easyfl_ext.models.lora import dense_layers, factors_since, lora_config, merged_copy, with_lora
from easyfl_ext.registry import register_model
from easyfl_ext.version import predates
from easyfl_ext.weights import load_weights, named_tensors

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from transformers import PretrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@register_model(name="hf")
def hf(spec: DataSpec, **arguments: Any) -> nn.Module:
    """The data says which kind of model it is."""
    if len(spec.input_shape) > 1 and EXTRA_KEY not in spec.extra:
        return build_model(TransformersBackbone, spec, arguments)
    return build_model(OwnTokensModel if len(spec.outputs.get("", ())) == 2 else HuggingFaceModel, spec, arguments)


class HuggingFaceModel(nn.Module):
    """Takes a tokenizer's output as keywords, and returns the logits. `network` is transformers' model, or PEFT's.

    Args:
        spec: the data's classes, or that the task is next tokens.
        name: a hub name, or a folder that `save_pretrained` wrote.
        lora: options of `peft.LoraConfig`, or true for its defaults. Without it, all weights train.
        revision: the hub's branch, tag or commit.
        dtype: float32 or bfloat16, for the frozen weights and the arithmetic. Weights that train are float32.
    """

    _is_mixed = takes_own_tokens = False

    def __init__(
        self, spec: DataSpec, name: str = "", lora: object = None, revision: str | None = None, dtype: str = "float32"
    ) -> None:
        super().__init__()
        if dtype not in DTYPES:
            raise ConfigError(f"model_args.dtype cannot be '{dtype}'. {suggest(dtype, DTYPES)}")
        text = spec.extra.get(EXTRA_KEY)
        self._spec, self._text, self._dtype = spec, text if isinstance(text, dict) else {}, DTYPES[dtype]
        if spec.is_multi_task or len(spec.outputs[""]) != 1 + self.takes_own_tokens:
            raise ConfigError("model=hf gives one class a text, or next tokens. For other tasks, register a model.")
        self._is_language = bool(self._text.get("is_language")) or self.takes_own_tokens
        self._source = Pretrained.find(name, revision)
        #: A run stores this in place of the frozen weights.
        self.pretrained = {"name": self._source.name, "revision": self._source.revision}
        self.has_lora = lora is not None and lora is not False
        network, new_parts = self._load()
        self._check_length(network)
        heads = [part for part, child in network.named_children() if child is not network.base_model]
        self.network = self._add_lora(network, lora, new_parts) if self.has_lora else network
        #: Whether float32 weights lie among those of `dtype`, apart from LoRA's own, which PEFT casts for.
        self._is_mixed = not predates(3) and _widen_trainable(self.network)
        #: What FedPer and FedRep keep at each client.
        self.head_names = [] if self._is_language else self._paths_of(heads)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Tensor) -> Tensor:
        return self._output(input_ids, attention_mask=attention_mask, **inputs).logits

    @set_variables(NO_KERNELS)
    def _output(self, input_ids: Tensor, **inputs: Tensor | None) -> Any:
        no_cache = {"use_cache": False} if getattr(self.network.config, "use_cache", False) else {}
        with self._casting(input_ids):
            return self.network(input_ids=input_ids, **no_cache, **inputs)

    @set_variables(NO_KERNELS)
    def generate(self, input_ids: Tensor, **options: Any) -> Tensor:
        """transformers' `generate`.

        Args:
            input_ids: the prompts' tokens.
            **options: such as `attention_mask` and `max_new_tokens`.
        """
        with self._casting(input_ids):
            return cast(Any, self.network).generate(input_ids=input_ids, **options)

    def _casting(self, inputs: Tensor) -> AbstractContextManager[object]:
        return torch.autocast(inputs.device.type, self._dtype, cache_enabled=False) if self._is_mixed else nullcontext()

    def export_to(self, folder: Path, merged: bool) -> None:
        """Write a PEFT adapter or, if `merged` or without LoRA, a whole model. The tokenizer goes with either."""
        is_adapter = self.has_lora and not merged
        if is_adapter:
            self._as_adapter().save_pretrained(str(folder), save_embedding_layers=False)
            if not self._is_language:
                # An adapter has no place for the classes and the padding token, which its base model must be given.
                self.network.config.save_pretrained(folder / "base")
        else:
            whole = merged_copy(cast("PeftModel", self.network)) if self.has_lora else self.network
            whole.save_pretrained(str(folder))
        self._check_written(folder, is_adapter)
        # A deployed server is not told the sites' folders, and takes its own model's tokenizer. So do own batches,
        # whose model may have none.
        name, revision = self._text.get("tokenizer"), self._text.get("revision")
        with nullcontext() if self._text else suppress(ConfigError):
            (Pretrained(name, revision) if name else self._source).tokenizer().save_pretrained(folder)

    @torch.no_grad()
    @set_variables(NO_KERNELS)
    def _check_written(self, folder: Path, is_adapter: bool) -> None:
        """Load the folder as its user will. Both sides compute in float32, so that rounding hides no fault."""
        if is_adapter:
            options = {} if self._is_language else {"config": Pretrained(str(folder / "base")).load("AutoConfig")}
            base = self._source.load(self._auto_class, dtype=self._dtype, ignore_mismatched_sizes=True, **options)
            written = import_extra("peft", "text").PeftModel.from_pretrained(base.float(), folder, torch_device="cpu")
        else:
            written = Pretrained(str(folder)).load(self._auto_class, dtype=torch.float32)
        own = self.network if self._dtype is torch.float32 else copy.deepcopy(self.network).float()
        tokens = torch.linspace(0, getattr(own.config.get_text_config(), "vocab_size", 256) - 1, 8).long()[None, 1:-1]
        if type(end := getattr(own.config, "eos_token_id", None)) is int and own.config.is_encoder_decoder:
            tokens[0, -1] = end  # BART classifies there.
        if fault := disagreement(written.eval()(input_ids=tokens).logits, own.eval()(input_ids=tokens).logits):
            other_way = "Export it with --merge." if is_adapter else "Drop --merge." if self.has_lora else ""
            raise ConfigError(f"Loaded again, the export is not the run's model: {fault}. {other_way}".strip())

    @property
    def _auto_class(self) -> str:
        return "AutoModelForCausalLM" if self._is_language else "AutoModelForSequenceClassification"

    def _add_lora(self, network: "PreTrainedModel", options: object, new_parts: list[str]) -> "PeftModel":
        config = lora_config(network, options, "CAUSAL_LM" if self._is_language else "SEQ_CLS", new_parts)
        adapted = with_lora(network, config, self._source.revision)
        targets = ", ".join(sorted({path.rpartition(".")[2] for path in adapted.targeted_module_names}))
        logger.info("LoRA of rank %d is on %s. model_args.lora.target_modules sets that.", config.r, targets)
        for part in new_parts:
            # PEFT trains a copy. Random values in the unused original would not be the same at every load.
            for parameter in network.get_submodule(f"{part}.original_module").parameters():
                parameter.detach().zero_()
        return adapted

    def _paths_of(self, parts: list[str]) -> list[str]:
        prefix = "network.base_model.model" if self.has_lora else "network"
        return [path for part in parts if list(self.get_submodule(path := f"{prefix}.{part}").parameters())]

    def _load(self) -> tuple["PreTrainedModel", list[str]]:
        """The pretrained model, and the names of the layers that do not have its weights."""
        config = self._source.load("AutoConfig")
        labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
        self._fit(config)
        network, report = self._source.model(
            self._auto_class,
            config,
            dtype=self._dtype,
            ignore_mismatched_sizes=not self._is_language,
            output_loading_info=True,
        )
        lacking = [*report["missing_keys"], *(key if type(key) is str else key[0] for key in report["mismatched_keys"])]
        if lacking:
            layers = ", ".join(sorted({key.rpartition(".")[0] for key in lacking}))
            logger.info("%s has no weights that fit %s, so those start at random.", self._source.name, layers)
        if not (self._is_language or predates(3)):
            lacking += _match_head(network, labels, lacking)
        # A classifier of several layers is one part, as PEFT trains it.
        inside = f"{network.base_model_prefix}."
        return network, sorted(
            {key.rpartition(".")[0] if key.startswith(inside) else key.split(".")[0] for key in lacking}
        )

    def _check_length(self, network: "PreTrainedModel") -> None:
        limit = getattr(network.config, "max_position_embeddings", None) or 0
        for path, module in network.named_modules():
            # RoBERTa and its kin number their places from after the padding token.
            if path.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                limit -= cast(int, module.padding_idx) + 1
                break
        if 0 < limit < self._text.get("longest", 0):
            raise ConfigError(f"'{self._source.name}' takes {limit} tokens at most. Set data.max_length={limit}.")

    def _fit(self, config: "PretrainedConfig") -> None:
        """Check the model's config against the data, and give it the classes."""
        name, transformers = self._source.name, import_extra("transformers", "text")
        if not self._is_language and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise ConfigError(
                f"The data has no images, and transformers cannot classify texts with '{name}', a {config.model_type} "
                "model. For other data, wrap it in a module of your own, and use register_model."
            )
        if 0 < (known := getattr(config, "vocab_size", None) or 0) <= self._text.get("highest_id", 0):
            raise ConfigError(
                f"'{name}' knows {known:,} tokens, and the tokenizer gives number {self._text['highest_id']:,}. Name "
                "the model's own in data.tokenizer, or save the model after resize_token_embeddings."
            )
        if self._is_language:
            # Only its decoder would be loaded. Any other that sees ahead is found by trying it.
            if config.is_encoder_decoder:
                raise ConfigError(
                    f"'{name}' reads a text in both directions, so it cannot learn to predict next tokens. Name a "
                    "column to classify in data.targets, or use a causal model such as distilbert/distilgpt2."
                )
            return
        classes = self._spec.extra.get("classes") or range(self._spec.num_classes)
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {label: index for index, label in config.id2label.items()}
        # A decoder classifies at the last token that is no padding.
        if self._text or getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = self._text["pad_id"] if self._text else self._source.tokenizer().pad_token_id

    def _as_adapter(self) -> "PeftModel":
        """`network`, or a wider adapter that holds the change too where frozen weights have moved, as in FedEx-LoRA."""
        network = cast("PeftModel", self.network)
        config = replace(cast("LoraConfig", network.peft_config["default"]), init_lora_weights=True)
        fresh = with_lora(self._load()[0], copy.deepcopy(config), self._source.revision)
        own, originals = named_tensors(network), named_tensors(fresh)
        frozen = [
            name for name, tensor in originals.items() if not tensor.requires_grad and ".original_module." not in name
        ]
        moved = {name for name in frozen if not torch.equal(own[name].cpu(), originals[name].to(own[name].dtype))}
        if not moved:
            return network
        layers = dense_layers(network, "An adapter for a model whose frozen weights have changed")
        if others := sorted(moved - {layer.name for layer in layers}):
            raise ConfigError(f"The run has changed '{others[0]}', which no adapter holds. Export it with --merge.")
        factors = [factors_since(layer, originals[layer.name]) for layer in layers]
        rank = max(len(a) for _, a in factors)
        logger.info("The run has changed frozen weights, so the adapter has rank %d and holds that change too.", rank)
        config = replace(config, r=rank, lora_alpha=rank, rank_pattern={}, alpha_pattern={}, use_rslora=False)
        wide = with_lora(self._load()[0], config, self._source.revision)
        trained = {name: tensor for name, tensor in named_tensors(wide).items() if tensor.requires_grad}
        _widen_trainable(wide)
        load_weights(wide, {name: own[name] for name in trained if own[name].shape == trained[name].shape})
        for layer, narrow, (b, a) in zip(dense_layers(wide, "An adapter"), layers, factors, strict=True):
            if (bias := trained.get(layer.name.replace("base_layer.weight", "lora_B.default.bias"))) is not None:
                bias.detach().mul_(narrow.scale / layer.scale)
            layer.b.detach().zero_()[:, : len(a)] = b
            layer.a.detach().zero_()[: len(a)] = a
        return wide


class OwnTokensModel(HuggingFaceModel):
    """A language model on a user's own batches. It shifts their `labels` as transformers does, and gives the loss."""

    takes_own_tokens = True

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **inputs: Tensor
    ) -> Tensor | dict[str, Tensor]:
        output = self._output(input_ids, attention_mask=attention_mask, labels=labels, **inputs)
        return output.logits if labels is None else {"loss": output.loss, "logits": output.logits}


def _widen_trainable(network: nn.Module) -> bool:
    """Make the weights that train float32, as bfloat16 would round their steps away. Whether any was narrower."""
    narrow = [own for own in network.parameters() if own.requires_grad and own.dtype is torch.bfloat16]
    # A CPU cannot take what a float32 layer gives through a narrower LayerNorm.
    norms = [own for module in network.modules() if isinstance(module, nn.LayerNorm) for own in module.parameters()]
    for parameter in narrow + norms if narrow else ():
        parameter.data = parameter.data.float()
    return bool(narrow)


@torch.no_grad()
def _match_head(network: "PreTrainedModel", labels: list[str], lacking: list[str]) -> list[str]:
    """Give each class the row that a trained last layer has for it, or else make that anew. Names what has changed."""
    classes, inside = list(cast(dict[int, str], network.config.id2label).values()), set(network.base_model.modules())
    layers = {path: own for path, own in network.named_modules() if isinstance(own, nn.Linear) and own not in inside}
    path = next((path for path in reversed(layers) if layers[path].out_features == len(classes)), None)
    if path is None or f"{path}.weight" in lacking:
        return []
    numbers = list(map(str, range(len(classes))))
    spellings = [(labels, classes), ([own.casefold() for own in labels], [own.casefold() for own in classes])]
    for known, wanted in [*spellings, (numbers, classes)]:
        if sorted(known) == sorted(set(wanted)) and len(known) == len(wanted):
            if known == wanted:
                return []
            for tensor in layers[path].parameters():
                tensor.copy_(tensor[list(map(known.index, wanted))])
            break
    else:
        logger.info("The model's last layer is for other classes (%s), so it starts at random.", ", ".join(labels[:12]))
        layers[path].reset_parameters()
    return [f"{path}.weight"]
