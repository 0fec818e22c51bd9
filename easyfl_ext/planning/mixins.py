"""`client.mixins` and `server.mixins`: add-ons in front of an algorithm's own class."""

import inspect
import itertools
from collections.abc import Iterator, Sequence

from easyfl_ext.errors import ConfigError, first_line
from easyfl_ext.inspection import is_built_in, names_in


def compose(mixins: Sequence[type], own: type, kind: str) -> type:
    """The class `(*mixins, own)`. It counts as built in only if all its parts are."""
    if not mixins:
        return own
    classes = (*mixins, own)
    if len(set(mixins)) < len(mixins):
        raise ConfigError(f"{kind}.mixins names one class twice. Remove one of the two.")
    for place, mixin in enumerate(mixins):
        if later := next((cls for cls in classes[place + 1 :] if issubclass(cls, mixin)), None):
            raise ConfigError(f"{kind}.mixins has {mixin.__name__}, which {later.__name__} brings already. Remove it.")
    for first, second in itertools.permutations(classes, 2):
        if lacking := sorted({*getattr(first, "needed_hooks", ())} & {*getattr(second, "unused_hooks", ())}):
            raise ConfigError(
                f"{first.__name__} relies on {lacking[0]}, and {second.__name__} trains without it, so the two "
                f"cannot be combined. Change {kind}.mixins."
            )
    module = next((cls.__module__ for cls in classes if not is_built_in(cls)), __name__)
    try:
        return type("+".join(cls.__name__ for cls in classes), classes, {"__module__": module})
    except TypeError as error:
        raise ConfigError(f"{kind}.mixins cannot go in front of {own.__name__}: {first_line(error)}") from None


def clashes(mixins: Sequence[type], composed: type, base: type) -> Iterator[str]:
    """A warning for each hook of a mixin that hides another class's, or that the algorithm never calls."""
    hooks = [name for name, value in vars(base).items() if inspect.isroutine(value) and name != "__init__"]
    added = {cls for mixin in mixins for cls in mixin.__mro__} - set(composed.__bases__[-1].__mro__)
    for hook in ("__init__", *hooks):
        definers = [cls for cls in composed.__mro__ if hook in vars(cls) and cls not in base.__mro__]
        for place, cls in enumerate(definers):
            if cls not in added:
                continue
            # To replace what it inherits is a class's own affair.
            hidden = [other for other in definers[place + 1 :] if not issubclass(cls, other)]
            if hidden and hook not in names_in(vars(cls)[hook]):
                yield (
                    f"{cls.__name__}.{hook} does not call super().{hook}, so {hidden[0].__name__}.{hook} never runs. "
                    "Call it, unless that is what you want."
                )
                break
            if unused_by := next((own for own in composed.__mro__ if hook in vars(own).get("unused_hooks", ())), None):
                yield f"{unused_by.__name__} trains without {hook}, so {cls.__name__}.{hook} has no effect."
