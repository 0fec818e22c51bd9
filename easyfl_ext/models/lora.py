"""LoRA through PEFT: a layer is W + c B A, with W frozen. Adds such layers to a model, and finds them in one."""

import copy
import dataclasses
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from easyfl_ext.errors import ConfigError, first_line, import_extra, suggest
from easyfl_ext.weights import named_tensors

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from transformers import PreTrainedModel

__all__ = ["NO_LORA", "LoraLayer", "dense_layers", "random_factors"]
COMMON_OPTIONS = ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora", "use_dora")
#: How an algorithm's refusal of a model without LoRA goes on after its name.
NO_LORA = "needs LoRA layers, and the model has none. Set model=hf and model_args.lora.r=8, or register a PEFT model."


class LoraLayer(NamedTuple):
    """A dense layer's `weight`, by its `name`, and its factors. GPT-2 keeps its weights transposed."""

    name: str
    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool


def random_factors(model: nn.Module) -> list[nn.Parameter]:
    """The factors that start at random: A, but for an embedding, whose A starts at zero, B.

    Args:
        model: has PEFT's LoRA layers at any depth.
    """
    return [own for name, own in model.named_parameters() if {"lora_A", "lora_embedding_B"} & set(name.split("."))]


def dense_layers(model: nn.Module, user: str) -> list[LoraLayer]:
    """The model's LoRA layers, which must all be just W + c B A. They are known by PEFT's attributes.

    Args:
        model: has PEFT's LoRA layers at any depth.
        user: who needs them so, such as an algorithm's name. It starts the error for a layer of another kind.
    """
    layers, modules = [], dict[str, Any](model.named_modules())
    for path, module in modules.items():
        if not {"lora_A", "base_layer"} <= dict(module.named_children()).keys():
            continue
        weight, adapters = getattr(module.base_layer, "weight", None), list(module.lora_A)
        if weight is None or weight.ndim != 2 or len(adapters) != 1 or getattr(module, "lora_variant", None):
            raise ConfigError(
                f"{user} needs one plain LoRA adapter on dense layers, and '{path}' has another kind, such as DoRA "
                "or an embedding's. Change the LoRA options, or its target_modules."
            )
        a, b, scale = module.lora_A[adapters[0]].weight, module.lora_B[adapters[0]].weight, module.scaling[adapters[0]]
        layers.append(LoraLayer(f"{path}.base_layer.weight", weight, a, b, scale, module.fan_in_fan_out))
    return layers


def lora_config(network: nn.Module, options: object, task_type: str | None, new_parts: Sequence[str]) -> "LoraConfig":
    """From `model_args.lora`. The `new_parts` have no pretrained weights, so they train whole."""
    peft = import_extra("peft", "text")
    if options is not True and not isinstance(options, Mapping):
        raise ConfigError(f"model_args.lora cannot be {options!r}. Give its options, as in model_args.lora.r=8.")
    known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init} - {"task_type", "peft_type"}
    given: dict[str, Any] = {}
    for key, value in options.items() if isinstance(options, Mapping) else ():
        given[f"lora_{key}" if key in ("alpha", "dropout") else key] = value
    for key in sorted(given.keys() - known):
        raise ConfigError(f"model_args.lora.{key} is no option of peft.LoraConfig. {suggest(key, COMMON_OPTIONS)}")
    if type(given.get("r", 1)) is not int or given.get("r", 1) < 1:
        raise ConfigError(f"model_args.lora.r must be a whole number of at least 1, not {given['r']!r}.")
    kind = getattr(getattr(network, "config", None), "model_type", "")
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind, "all-linear")
    if task_type is None and not any(isinstance(layer, nn.Linear) for layer in network.modules()):
        usual = [path for path, layer in network.named_modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    given["target_modules"] = targets = given.get("target_modules") or usual
    if isinstance(given.get("modules_to_save"), str):
        given["modules_to_save"] = [given["modules_to_save"]]
    paths = [f".{path}" for path, _ in network.named_modules()]
    # PEFT objects only where no target at all matches.
    for key in ("target_modules", "modules_to_save"):
        for name in given[key] if isinstance(given.get(key), list) else ():
            if not any(path.endswith(f".{name}") for path in paths):
                raise _unmatched(key, name, network)
    if isinstance(targets, str) and any(path.endswith(f".{targets}") for path in paths):
        given["target_modules"] = [targets]  # PEFT would take a lone name for a pattern of the whole path.
    given["modules_to_save"] = sorted({*new_parts, *(given.get("modules_to_save") or ())}) or None
    return peft.LoraConfig(task_type=task_type, **given)


def with_lora(network: nn.Module, config: "LoraConfig", revision: str | None) -> "PeftModel":
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for each layer.
            return import_extra("peft", "text").get_peft_model(network, config, revision=revision)
    except ValueError as error:
        if "not found in the base model" in str(error):
            raise _unmatched("target_modules", config.target_modules, network) from None
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(f"model_args.lora does not fit the model: {reason}") from None


def merged_copy(adapted: "PeftModel") -> "PreTrainedModel":
    """The base model, with the adapter added into its weights."""
    # In bfloat16, a small change would be rounded away as it is added.
    adapted = copy.deepcopy(adapted).float()
    uses = Counter(map(id, named_tensors(adapted).values()))
    is_replicated = getattr(adapted.active_peft_config, "layer_replication", None)
    for path, layer in adapted.named_modules():
        # PEFT would add the adapter of an embedding to the output layer that is tied to it, and the other way round.
        # Replicated layers share all their weights, and a saved model has no way to say so.
        for name, weight in list(layer.named_parameters(recurse=False)):
            if uses[id(weight)] > 1 and (is_replicated or path.endswith(".base_layer")):
                setattr(layer, name, copy.deepcopy(weight))
                adapted.config.tie_word_embeddings = False
    try:
        return adapted.merge_and_unload()
    except (ValueError, RuntimeError, NotImplementedError) as error:
        raise ConfigError(f"PEFT cannot merge this adapter: {first_line(error).rstrip('.')}. Drop --merge.") from None


def _unmatched(key: str, name: object, network: nn.Module) -> ConfigError:
    layers = {path.split(".")[-2] for path, weight in network.named_parameters() if weight.ndim > 1 and "." in path}
    return ConfigError(f"model_args.lora.{key} names '{name}', which matches no layer. {suggest(name, layers)}")


@torch.no_grad()
def factors_since(layer: LoraLayer, original: Tensor) -> tuple[Tensor, Tensor]:
    """The narrowest (B, A) whose product takes the `original` weight to the layer's W + c B A, up to its rounding."""
    shift = layer.weight.double() - original.double()
    change = (shift.T if layer.is_transposed else shift) + layer.scale * layer.b.double() @ layer.a.double()
    left, values, right = torch.linalg.svd(change, full_matrices=False)
    rank = max(1, int((values > torch.finfo(torch.float32).eps * original.float().norm() / 2).sum()))
    roots = values[:rank].sqrt()
    return left[:, :rank] * roots, roots[:, None] * right[:rank]
