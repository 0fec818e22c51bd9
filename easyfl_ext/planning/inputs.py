"""Finds how a model takes its inputs: as one argument or as several, and with or without the target."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.tasks.calling import Call, Style, has_entries, parameters_of, style_by_signature
from easyfl_ext.tasks.nested import Batch, Inputs, Key, entries, entry, is_movable
from easyfl_ext.training.batches import move_batch
from easyfl_ext.weights.named import floating_type

logger = logging.getLogger(__name__)
TARGET_NAMES = ("labels", "label", "targets", "target", "y")


@torch.no_grad()
def find_call(model: nn.Module, batch: Batch, target_key: Key | None, conf: DictConfig, is_quiet: bool = False) -> Call:
    """The first call that `model` accepts, or else the likeliest. `target_key` is the target's name in the data."""
    calls = [replace(call, for_gpu=conf.device != "cpu") for call in _possible_calls(model, batch[0], target_key, conf)]
    for call in calls:
        try:
            call(model.eval(), *move_batch(batch, "cpu", floating_type(model))[:2])
        except Exception:
            # A user's own loop may call the model in another way. Where a built-in one does, `check_fit` says more.
            continue
        if not is_quiet:
            _announce(call, batch[0])
        return call
    parameters = list(parameters_of(model))
    names_others = any(entry(batch[0], name) is not None for name in parameters[1:])
    likeliest = "keywords" if names_others else style_by_signature(model, batch[0])
    return next((call for call in calls if call.style == likeliest), calls[0])


def _possible_calls(model: nn.Module, inputs: Inputs, target_key: Key | None, conf: DictConfig) -> Iterator[Call]:
    """One argument comes first, as a model that can take it has always been given it."""
    styles: list[Style] = [conf.client.model_inputs]
    if styles == ["auto"] and has_entries(inputs):
        styles = ["whole", "keywords"] if isinstance(inputs, Mapping) else ["whole", "positions"]
        styles += ["positions"] if isinstance(inputs, Mapping) and len(inputs) == 1 else []
    elif styles == ["auto"] and _is_object(inputs):
        styles = ["whole", "keywords"]
    calls = [_fitted(style, model, inputs, target_key, conf.client.model_loss) for style in styles]
    yield from calls
    if isinstance(target_key, str) and isinstance(inputs, Mapping):
        # The model may look its target up in the dict, or among its **keywords.
        yield from (replace(call, target_name=target_key, target_within=call.style == "whole") for call in calls[:2])


def _is_object(inputs: Inputs) -> bool:
    return is_movable(inputs) and not isinstance(inputs, torch.Tensor | Mapping)


def _fitted(style: Style, model: nn.Module, inputs: Inputs, target_key: Key | None, model_loss: bool | None) -> Call:
    parameters = parameters_of(model)
    kinds = {one.kind.name for one in parameters.values()} or {"VAR_POSITIONAL", "VAR_KEYWORD"}
    by_place = [name for name, one in parameters.items() if one.kind < one.VAR_POSITIONAL]
    given, filled = list(entries(inputs)), by_place[:1]
    dropped: list[Key] = []
    attributes: list[str] = []
    if has_entries(inputs) and style == "keywords" and isinstance(inputs, Mapping):
        filled = list(inputs)
        dropped = [] if "VAR_KEYWORD" in kinds else [key for key in given if key not in parameters]
    elif has_entries(inputs) and style in ("keywords", "positions"):
        filled = by_place[: len(given)]
        dropped = [] if "VAR_POSITIONAL" in kinds else given[len(by_place) :]
    elif style == "keywords" and _is_object(inputs):
        attributes = [name for name in parameters if name != target_key and entry(inputs, name) is not None]
        filled = attributes
    free = [
        name for name in (target_key, *TARGET_NAMES) if isinstance(name, str) and name in parameters.keys() - filled
    ]
    # An optional `labels` is given only on request, as a language model would shift targets that are shifted already.
    wanted = [
        name
        for name in free
        if parameters[name].default is parameters[name].empty
        or model_loss
        or (name == target_key and model_loss is None)
    ]
    if model_loss and "VAR_KEYWORD" in kinds:
        wanted.append(target_key if isinstance(target_key, str) else TARGET_NAMES[0])
    return Call(style, tuple(dropped), tuple(attributes), next(iter(wanted), None))


def _announce(call: Call, inputs: Inputs) -> None:
    if has_entries(inputs) or call.attributes:
        given = [key for key in call.attributes or entries(inputs) if key not in call.dropped]
        way = {"whole": "as its one argument", "keywords": "as keywords"}.get(call.style, "as arguments, in order")
        logger.info("The model is given the inputs %s %s. client.model_inputs overrules this.", given, way)
    if call.dropped:
        logger.warning("The model has no parameter for the inputs %s, so it is not given them.", list(call.dropped))
    if call.target_name:
        logger.info("The model is also given the target, as '%s', in training and in evaluation.", call.target_name)
