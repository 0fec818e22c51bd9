"""Refuses, before any site is asked, what only a simulation can do."""

import ast
import inspect
import textwrap
from collections.abc import Iterator

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.resolve import as_tree, built_in_section, privacy_unit
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in, overrides
from easyfl_ext.planning.choices import class_in_use
from easyfl_ext.schedules import AsynchronousServer
from easyfl_ext.server.base import BaseServer

#: A server's attributes and methods that give handles of clients.
HANDLES = ("selected_clients", "grouped_clients", "_clients", "get_clients", "get_test_clients")
#: Functions that give back the items which they are given.
PASSING = ("list", "tuple", "sorted", "reversed", "max", "min", "sample", "choice")


def check(conf: DictConfig) -> None:
    if obstacle := next(_obstacles(conf), None):
        raise ConfigError(f"This needs the simulator, and cannot run on real sites: {obstacle}.")
    if privacy_unit(conf) == "client" and conf.server.turn_timeout is not None:
        raise ConfigError(
            "This run cannot be private: a resume could not replay which sites were late. "
            "Unset server.turn_timeout, or set privacy.unit=sample."
        )


def _obstacles(conf: DictConfig) -> Iterator[str]:
    cls = class_in_use(registry.servers, conf)
    who = f"algorithm={conf.algorithm}" if is_built_in(cls) else cls.__name__
    if issubclass(cls, AsynchronousServer):
        yield f"{who} is asynchronous, on the simulated clock. Use a synchronous algorithm"
    if built_in_section(conf, "clock") is not None:
        yield "the section clock simulates time. Leave it out; server.turn_timeout limits real time"
    if overrides(cls, BaseServer, "arrange_data"):
        yield f"{who} needs all the clients' data in one place, for its arrange_data. Use another algorithm"
    if getattr(cls, "needs_own_data", False):
        yield f"{who} trains on data at the server, which has none. Use another algorithm"
    attack = built_in_section(conf, "attack")
    if attack is not None and attack.type != "none" and _colludes(attack):
        yield f"attack.type={attack.type} sees the other clients' updates. Use an attack in which each acts alone"
    for own in (own for own in cls.__mro__ if not is_built_in(own)):
        for method, attribute in _read_through_handles(own):
            yield (
                f"{own.__name__}.{method} uses a client's '{attribute}' through its attribute handle. "
                "Let clients send it in extras or track it, and send them values in broadcast"
            )


def _colludes(attack: DictConfig) -> bool:
    try:
        return registry.attacks[attack.type](**as_tree(attack)["args"]).uses("collude")
    except TypeError as error:
        raise ConfigError(f"attack.args does not suit {attack.type}: {error}.") from None


def _read_through_handles(cls: type) -> Iterator[tuple[str, str]]:
    """(method, attribute), as far as the source shows. The transport refuses any other use when it comes."""
    for name, method in vars(cls).items():
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method))) if inspect.isfunction(method) else None
        except (OSError, SyntaxError):
            continue
        lists = set(list(inspect.signature(method).parameters)[1:2] if tree and name == "selection" else ())
        for attribute in _attributes_of_handles(tree, lists) if tree else ():
            yield name, attribute


def _attributes_of_handles(tree: ast.AST, lists: set[str]) -> Iterator[str]:
    def holds_handles(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in PASSING:
            return any(map(holds_handles, node.args[:1]))
        node = node.func if isinstance(node, ast.Call) else node
        is_servers = isinstance(node, ast.Attribute) and node.attr in HANDLES and ast.unparse(node.value) == "self"
        return is_servers or (isinstance(node, ast.Name) and node.id in lists)

    def used(scope: ast.AST, handle: str) -> Iterator[str]:
        nodes = (node for node in ast.walk(scope) if isinstance(node, ast.Attribute))
        return (node.attr for node in nodes if node.attr != "cid" and ast.unparse(node.value) == handle)

    for node in ast.walk(tree):
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            if holds_handles(loop.iter):
                yield from used(node, ast.unparse(loop.target))
        if isinstance(node, ast.Subscript) and holds_handles(node.value) and not isinstance(node.slice, ast.Slice):
            yield from used(tree, ast.unparse(node))
        if isinstance(node, ast.Call) and holds_handles(node):
            for key in (word.value for word in node.keywords if isinstance(word.value, ast.Lambda)):
                yield from (name for argument in key.args.args[:1] for name in used(key, argument.arg))
