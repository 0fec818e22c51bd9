"""A multi-task model's `decoders`: a `ModuleDict` by task, or a `ModuleList` beside a dict `task_to_decoder`."""

from collections.abc import Collection, Mapping

from torch import nn


def decoder_keys(model: nn.Module) -> dict[str, str]:
    """By task, the name of its module within `model.decoders`. Empty for a model that does not tell.

    Args:
        model: has `decoders`, as a `ModuleDict` by task or as a `ModuleList` beside a dict `task_to_decoder`.
    """
    decoders, table = getattr(model, "decoders", None), getattr(model, "task_to_decoder", None)
    if isinstance(decoders, nn.ModuleDict):
        return {task: task for task in decoders}
    if not isinstance(decoders, nn.ModuleList) or not isinstance(table, Mapping | nn.ModuleDict):
        return {}
    places = {id(decoder): str(place) for place, decoder in enumerate(decoders)}
    return {task: places[id(decoder)] for task, decoder in table.items() if id(decoder) in places}


def decoder_paths(model: nn.Module) -> dict[str, str]:
    """By task, what its decoder's `state_dict` names start with, however deep in the model it lies.

    Args:
        model: has `decoders` as for `decoder_keys`, or has parts that do.
    """
    return {
        task: f"{path}.decoders.{key}.".removeprefix(".")
        for path, module in model.named_modules()
        for task, key in decoder_keys(module).items()
    }


def keep_decoders(model: nn.Module, tasks: Collection[str]) -> None:
    """Remove the decoders of all other tasks.

    Args:
        model: as for `decoder_keys`. It is changed in place.
        tasks: those whose decoders stay.
    """
    others, decoders = [task for task in decoder_keys(model) if task not in tasks], model.decoders
    table: nn.ModuleDict = decoders if isinstance(decoders, nn.ModuleDict) else model.task_to_decoder  # type: ignore[assignment]
    for task in others:
        del table[task]
    if isinstance(decoders, nn.ModuleList):
        model.decoders = nn.ModuleList(decoder for decoder in decoders if decoder in table.values())
        # A forward may pair the list with these names by position.
        if isinstance(names := getattr(model, "tasks", None), list | tuple):
            vars(model)["tasks"] = [task for task in names if task not in others]
