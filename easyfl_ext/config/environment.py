"""Environment variables that a library reads, set for a block or a function and then put back."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def set_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these, whatever the user has set."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def default_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of them that are not set."""
    with set_variables({name: value for name, value in variables.items() if name not in os.environ}):
        yield
