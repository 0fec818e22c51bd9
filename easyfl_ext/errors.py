"""Errors that a user can mend, and helpers that word them."""

import difflib
import importlib
import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

__all__ = [
    "ClientError",
    "ConfigError",
    "DataError",
    "EasyFLError",
    "StateError",
    "StorageError",
    "TrainingError",
    "import_extra",
    "suggest",
]
_PACKAGE = f"{Path(__file__).parent}{os.sep}"


class EasyFLError(Exception):
    """Base of every error whose message names a cause and a fix."""


class ConfigError(EasyFLError, ValueError):
    """A key, a value, a registration or a combination of them cannot be used."""


class DataError(EasyFLError, ValueError):
    """Data is missing, malformed, or does not fit the model."""


class StorageError(EasyFLError):
    """A run folder cannot be read or written."""


class TrainingError(EasyFLError):
    """A run that had started cannot go on."""


class ClientError(TrainingError):
    """A client's turn failed. The message names the client, the round and the stage."""


class StateError(TrainingError):
    """An attribute of a client or a server cannot be saved or restored."""


class CardError(ConfigError):
    """A GPU cannot go on under `execution.graphs` and `execution.lanes`. The text tells of no client's data."""


class TurnTimeout(BaseException):
    """Not an `Exception`, so that a hook's own `except Exception` cannot swallow it."""


def first_line(error: BaseException) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the choice nearest to `word`, and lists them all.

    Args:
        word: What the user wrote.
        choices: What they could have written.
    """
    names = sorted(str(choice) for choice in choices)
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.5)
    offer = f"Did you mean '{by_lower_case[nearest[0]]}'? " if nearest else ""
    return f"{offer}Choices: {', '.join(names[:40]) or 'none'}{', ...' if len(names) > 40 else ''}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it.

    Args:
        module: The module's name.
        extra: The extra that installs it.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs the extra easyfl_ext[{extra}] ({error}). "
            f'Install it from the project\'s folder: pip install ".[{extra}]"'
        ) from None


def blame(error: BaseException, who: str, round_id: int, stage: str, otherwise: type[EasyFLError]) -> EasyFLError:
    """An error that names who failed, the round and the stage. Its text holds the traceback, to cross processes."""
    where = f"{who} failed in round {round_id}, stage {stage}"
    for kind in (ConfigError, DataError, StateError, StorageError):
        if isinstance(error, kind):
            return kind(f"{where}: {error}")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_PACKAGE) and "contextlib" not in frame.filename]
    own = own or frames[-3:]
    summary = str(error) if isinstance(error, EasyFLError | TurnTimeout) else f"{type(error).__name__}: {error}"
    lines = "".join(traceback.format_list(own)).rstrip()
    return otherwise(f"{where}: {summary}" + (f"\nTraceback (most recent call last):\n{lines}" if lines else ""))
