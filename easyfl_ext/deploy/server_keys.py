"""Which keys of a config a server may set at a site: those of training, and none that names a file or a source."""

import re
from collections.abc import Iterator, Mapping

from easyfl_ext.config.resolve import CORE_KEYS, PASSED_ON
from easyfl_ext.types import Tree

#: With `client`, these are all of the core's keys that a server sets. The sections of algorithms come on top.
TRAINING_KEYS = (
    *("algorithm", "seed", "data.train_test_split", "data.validation_split", "data.folds", "data.fold"),
    *("server.rounds", "server.clients_per_round", "server.aggregation_content", "server.aggregation_strategy"),
    *("compression.upload", "compression.ratio", "compression.error_feedback", "execution.mixed_precision"),
)
SITES_OWN = (
    *("site", "init_from", "gpu", "attack", "clock", "num_workers", PASSED_ON),
    *("privacy.noise_seed", "privacy.vectorized", "privacy.log_raw_figures"),
)
#: These are looked up among the site's registrations and columns, and never opened, so they may hold any text.
NAMES = ("algorithm", "name", "mixins", "tasks", "task_weights", "metrics", "output_item", "mas.groups")
_WORDS = re.compile(r"([\w ,+=%()-]|(?<=\d)\.(?=\d))*")
_PLACE = re.compile(r"(^|[._])(paths?|dirs?|directory|files?|filename|folders?|root|ur[il]|modules?|imports?)($|[._])")


def split(tree: Mapping[str, object], prefix: str = "") -> tuple[Tree, Tree]:
    """A config, or a client's, as (what a server may set, the rest)."""
    settable: Tree = {}
    rest: Tree = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            for side, part in zip((settable, rest), split(value, f"{key}."), strict=True):
                side.update({name: part} if part else {})
        else:
            (settable if _may_set(key, value) else rest)[name] = value
    return settable, rest


def _may_set(key: str, value: object) -> bool:
    section = key.partition(".")[0]
    if section in CORE_KEYS and section != "client" and key not in TRAINING_KEYS:
        return False
    # In a client's config it would take the place of the section by which a site keeps its account.
    if _is_within(key, ("client.privacy",)):
        return False
    key, texts = key.removeprefix("client."), list(_texts(value))
    if _is_within(key, SITES_OWN) or any("${" in text for text in texts):
        return False
    if _is_within(key, NAMES) or not any(texts):
        return True
    return not _PLACE.search(key.lower()) and all(map(_WORDS.fullmatch, texts))


def _is_within(key: str, keys: tuple[str, ...]) -> bool:
    return any(key == other or key.startswith(f"{other}.") for other in keys)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode("latin-1")
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def without_texts(value: object) -> object:
    """Plain values with each text blanked, unless it is a mere word."""
    if isinstance(value, Mapping):
        return {key: without_texts(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_texts, value))
    return "" if isinstance(value, str) and not _WORDS.fullmatch(value) else value
