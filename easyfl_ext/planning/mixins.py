"""`client.mixins` and `server.mixins`: add-ons in front of an algorithm's own class."""

import inspect
import itertools
from collections.abc import Iterator, Sequence

from easyfl_ext.errors import ConfigError, first_line
from easyfl_ext.inspection import is_built_in
from easyfl_ext.registry import belongs_to_algorithm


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


def hooks_of(base: type) -> list[str]:
    return [name for name, value in vars(base).items() if inspect.isroutine(value)]


def clashes(mixins: Sequence[type], composed: type, base: type) -> Iterator[str]:
    """A sentence for each hook of a mixin that the algorithm never calls, or that may hide another class's."""
    behind = composed.__bases__[-1].__mro__
    vouched = {cls for mixin in mixins if getattr(mixin, "calls_super", False) for cls in mixin.__mro__}
    for hook in hooks_of(base):
        definers = [cls for cls in composed.__mro__ if hook in vars(cls) and cls not in base.__mro__]
        unused_by = next((cls for cls in composed.__mro__ if hook in vars(cls).get("unused_hooks", ())), None)
        for place, cls in enumerate(definers):
            if cls in behind:
                continue
            name = f"{cls.__name__}.{hook}"
            # To replace what it inherits is a class's own affair.
            hidden = next((other.__name__ for other in definers[place + 1 :] if not issubclass(cls, other)), None)
            if unused_by and not issubclass(unused_by, cls):
                yield f"{unused_by.__name__} trains without {hook}, so {name} has no effect. Change client.mixins."
            elif hidden and hook == "train" and vars(cls).get("unused_hooks") and cls not in vouched:
                yield f"{name} is a loop of its own, so {hidden}.train would never run. Change client.mixins."
            elif hidden and cls not in vouched and not belongs_to_algorithm(cls):
                yield (
                    f"{name} stands in front of {hidden}.{hook}, which runs only if it calls super().{hook}. "
                    "See that the mixin's hooks do so, and say it on the class: calls_super = True"
                )
