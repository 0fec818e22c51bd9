"""`model: hf`: a pretrained Hugging Face transformer that classifies texts or continues them, whole or with LoRA."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.datasets.readers.text import EXTRA_KEY
from easyfl_ext.errors import ConfigError, import_extra, suggest
from easyfl_ext.hub import Pretrained
from easyfl_ext.models.lora import dense_layers, factors_since, lora_config, merged_copy, with_lora
from easyfl_ext.registry import register_model
from easyfl_ext.weights import load_weights, named_tensors

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from transformers import PretrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@register_model(name="hf")
class HuggingFaceModel(nn.Module):
    """Takes a tokenizer's output as keywords, and returns the logits. `network` is transformers' model, or PEFT's.

    Args:
        name: a hub name, or a folder that `save_pretrained` wrote.
        lora: options of `peft.LoraConfig`, or true for its defaults. Without it, all weights train.
        revision: the hub's branch, tag or commit.
        dtype: float32 or bfloat16, for the pretrained weights. LoRA's factors are float32.
    """

    def __init__(
        self, spec: DataSpec, name: str = "", lora: object = None, revision: str | None = None, dtype: str = "float32"
    ) -> None:
        super().__init__()
        if dtype not in DTYPES:
            raise ConfigError(f"model_args.dtype cannot be '{dtype}'. {suggest(dtype, DTYPES)}")
        text = spec.extra.get(EXTRA_KEY)
        self._spec, self._text, self._dtype = spec, text if isinstance(text, dict) else {}, DTYPES[dtype]
        if spec.is_multi_task or len(spec.outputs[""]) != 1:
            raise ConfigError("model=hf gives one class a text or, under data.dataset=text, next tokens. Use that.")
        self._is_language, self._source = bool(self._text.get("is_language")), Pretrained.find(name, revision)
        #: A run stores this in place of the frozen weights.
        self.pretrained = {"name": self._source.name, "revision": self._source.revision}
        self.has_lora = lora is not None and lora is not False
        network, new_parts = self._load()
        if new_parts:
            logger.info("%s has no weights that fit %s, so those start at random.", name, ", ".join(new_parts))
        heads = [part for part, child in network.named_children() if child is not network.base_model]
        self.network = self._add_lora(network, lora, new_parts) if self.has_lora else network
        #: What FedPer and FedRep keep at each client.
        self.head_names = [] if self._is_language else self._paths_of(heads)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Tensor) -> Tensor:
        no_cache = {"use_cache": False} if getattr(self.network.config, "use_cache", False) else {}
        return self.network(input_ids=input_ids, attention_mask=attention_mask, **no_cache, **inputs).logits

    def export_to(self, folder: Path, merged: bool) -> None:
        """Write a PEFT adapter or, if `merged` or without LoRA, a whole model. The tokenizer goes with either."""
        if not self.has_lora:
            self.network.save_pretrained(str(folder))
        elif merged:
            merged_copy(cast("PeftModel", self.network)).save_pretrained(folder)
        else:
            self._as_adapter().save_pretrained(str(folder), save_embedding_layers=False)
            if not self._is_language:
                # An adapter has no place for the classes and the padding token, which its base model must be given.
                self.network.config.save_pretrained(folder / "base")
        if self._text:
            # A deployed server is not told the sites' folders, and takes its own model's tokenizer.
            name, revision = self._text["tokenizer"], self._text["revision"]
            (Pretrained(name, revision) if name else self._source).tokenizer().save_pretrained(folder)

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
        """The pretrained model, and the names of the layers for which it has no weights."""
        config = self._source.load("AutoConfig")
        self._fit(config)
        network, report = self._source.load(
            "AutoModelForCausalLM" if self._is_language else "AutoModelForSequenceClassification",
            config=config,
            dtype=self._dtype,
            ignore_mismatched_sizes=not self._is_language,
            output_loading_info=True,
        )
        lacking = [*report["missing_keys"], *(key if type(key) is str else key[0] for key in report["mismatched_keys"])]
        # A classifier of several layers is one part, as PEFT trains it.
        inside = f"{network.base_model_prefix}."
        return network, sorted(
            {key.rpartition(".")[0] if key.startswith(inside) else key.split(".")[0] for key in lacking}
        )

    def _fit(self, config: "PretrainedConfig") -> None:
        """Check the model's config against the data, and give it the classes."""
        name, limit = self._source.name, getattr(config, "max_position_embeddings", None) or 0
        if 0 < limit < self._text.get("longest", 0):
            raise ConfigError(f"'{name}' takes {limit} tokens at most. Set data.max_length={limit}.")
        if 0 < (known := getattr(config, "vocab_size", None) or 0) <= self._text.get("highest_id", 0):
            raise ConfigError(
                f"'{name}' knows {known:,} tokens, and the tokenizer gives number {self._text['highest_id']:,}. Name "
                "the model's own in data.tokenizer, or save the model after resize_token_embeddings."
            )
        if self._is_language:
            is_masked = type(config) in import_extra("transformers", "text").MODEL_FOR_MASKED_LM_MAPPING
            if config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", False)):
                raise ConfigError(
                    f"'{name}' reads a text in both directions, so it cannot learn to predict next tokens. Name a "
                    "column to classify in data.targets, or use a causal model such as distilbert/distilgpt2."
                )
            return
        classes = self._spec.extra.get("classes") or range(self._spec.num_classes)
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {label: index for index, label in config.id2label.items()}
        # A decoder classifies at the last token that is no padding.
        if self._text or config.pad_token_id is None:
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
        moved = {name for name in frozen if not torch.equal(own[name].cpu(), originals[name])}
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
        load_weights(wide, {name: own[name] for name in trained if own[name].shape == trained[name].shape})
        for layer, (b, a) in zip(dense_layers(wide, "An adapter"), factors, strict=True):
            layer.b.detach().zero_()[:, : len(a)] = b
            layer.a.detach().zero_()[: len(a)] = a
        return wide
