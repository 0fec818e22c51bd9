"""Builds a registered model."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.errors import ConfigError, EasyFLError, suggest
from easyfl_ext.models.peft_base import with_named_base
from easyfl_ext.weights import ModelCopier
from easyfl_ext.weights.copy_on_write import shared_copy


def build_model(source: Any, spec: DataSpec, arguments: Mapping[str, Any]) -> nn.Module:
    """A fresh module from an instance, which is copied, or from a class or factory."""
    if isinstance(source, nn.Module):
        return with_named_base(ModelCopier(source).copy(copy_frozen=shared_copy))
    signature = inspect.signature(source)
    accepted = [name for name in signature.parameters if name != "spec"]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for name in arguments:
            if name not in accepted:
                raise ConfigError(f"The model has no argument model_args.{name}. {suggest(name, accepted)}")
    given = {**arguments, "spec": spec} if "spec" in signature.parameters else dict(arguments)
    try:
        signature.bind(**given)
    except TypeError as error:
        raise ConfigError(f"The model cannot be built: {error}. Give it under model_args.") from None
    try:
        model = source(**given)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, EasyFLError) or not arguments:
            raise
        raise ConfigError(f"The model cannot be built with model_args {dict(arguments)}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The registered model factory must return an nn.Module, not {type(model).__name__}.")
    return with_named_base(model)


def default_model_name(spec: DataSpec) -> str:
    if spec.is_multi_task:
        return "multitask"
    is_image = len(spec.input_shape) in (2, 3) and min(spec.input_shape[-2:]) >= 8
    return "lenet" if is_image else "mlp"
