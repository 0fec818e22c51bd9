"""Which way a figure is better. A direction is declared, here or with the metric, and never read off a name."""

from collections.abc import Mapping

#: "min" or "max", by a figure's tag without its split: `f1`, or `f1/outcome` for one task of several.
Directions = Mapping[str, str]
#: The figures whose meaning the package fixes, whoever measures them.
STANDARD = {"loss": "min", "rmse": "min", "mae": "min", "accuracy": "max"}
#: Totals that grow through a run, and so reach a target from below.
_GROWING = ("privacy/epsilon", "clock/seconds")
_SPLITS = ("val/personal/", "unseen/personal/", "unseen/", "train/", "test/", "val/", "personal/", "local/")


def direction(tag: str, declared: Directions | None = None) -> str | None:
    """The declared direction of a tag, which may begin with its split, or None."""
    if tag in _GROWING:
        return "max"
    if tag.split("/")[:2] == ["train", "personal_loss"] or tag.removeprefix("test/") == "attack_success":
        return "min"
    tag = tag.replace("/subset/", "/", 1) if tag.startswith(tuple(f"{split}subset/" for split in _SPLITS)) else tag
    known = {**(declared or {}), **STANDARD}
    for name in (tag, *(tag.removeprefix(split) for split in _SPLITS)):
        for figure in (name, name.removesuffix("_mean"), name.removesuffix("_worst10")):
            if found := known.get(figure) or STANDARD.get(figure.partition("/")[0]):
                return found
    return None
