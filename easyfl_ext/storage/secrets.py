"""Takes passwords and seeds of noise out of whatever others may read."""

import re
from collections.abc import Mapping
from typing import Any

from easyfl_ext.config.settings import flatten

HIDDEN = "***"
#: Any setting of a tracker may be a password, but for these.
_HARMLESS = ("dir", "entity", "experiment", "group", "job_type", "mode", "name", "notes", "project", "tags", "uri")
#: The name of a key that holds a password, wherever it stands.
_PASSWORD = re.compile(r"(.*_)?(password|passwd|api_key|secret_key|(access|api|auth|hf)_token)", re.IGNORECASE)
#: What stands before the host of an address, with or without a scheme, and a secret in its query.
_CREDENTIALS = re.compile(
    r"(?<=://)(?:[^\s/@:]*:\S*|[^\s/]*)(?=@)|^[^\s/@:]+:(?!//)\S+(?=@)"
    r"|(?P<name>[?&;][\w.-]{0,40}(?:pass|pwd|secret|token|key|sig|auth|credential)[\w.-]{0,40}=)[^\s&;]+",
    re.IGNORECASE,
)


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(lambda found: (found["name"] or "") + HIDDEN, text)


def without_secrets(value: Any, path: tuple[str, ...] = ()) -> Any:
    """A copy of a config, nested or by dotted key, or of anything that holds one."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item, (*path, *str(key).split("."))) for key, item in value.items()}
    if "noise_seed" in path[-1:]:
        return None
    if isinstance(value, list | tuple):
        return [without_secrets(item, path) for item in value]
    setting = path[path.index("sink_args") + 2 :] if "sink_args" in path else ()
    is_password = (setting and setting[0] not in _HARMLESS) or (path and value and _PASSWORD.fullmatch(path[-1]))
    if is_password and not isinstance(value, bool | None):
        return HIDDEN
    return without_credentials(value) if isinstance(value, str) else value


def secrets_of(config: Mapping[str, Any]) -> set[str]:
    """The texts that `without_secrets` hides, and the passwords within them, to look for in a library's message."""
    flat = flatten(config)
    hidden = [str(flat[key]) for key, value in without_secrets(flat).items() if value != flat[key]]
    passwords = [found[0][len(found["name"] or "") :] for text in hidden for found in _CREDENTIALS.finditer(text)]
    return {*hidden, *(password.partition(":")[2] or password for password in passwords)} - {""}


def with_secrets(edited: Any, whole: Any, shown: Any) -> Any:
    """Undo `without_secrets`, which made `shown` of `whole`, wherever `edited` is still as it was shown."""
    if all(isinstance(tree, dict) for tree in (edited, whole, shown)):
        return {key: with_secrets(item, whole.get(key), shown.get(key)) for key, item in edited.items()}
    return whole if edited == shown else edited
