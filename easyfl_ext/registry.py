"""Names for clients, servers, models, data sets, tasks, codecs and algorithms."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.inspection import is_built_in

__all__ = [
    "is_built_in",
    "register_algorithm",
    "register_client",
    "register_dataset",
    "register_model",
    "register_server",
]

Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """The entries of one kind: any number by name, and the latest unnamed one."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.named: dict[str, Entry] = {}
        self.unnamed: Entry | None = None

    def add(self, entry: Entry, name: str | None) -> None:
        if name is None:
            self.unnamed = entry
        elif isinstance(name, str) and name:
            self.named[name] = entry
        else:
            raise ConfigError(f"The name of a {self.kind} must be non-empty text, not {name!r}.")

    def __getitem__(self, name: str) -> Entry:
        if name not in self.named:
            raise ConfigError(f"There is no {self.kind} named '{name}'. {suggest(name, self.named)}")
        return self.named[name]

    def __contains__(self, name: object) -> bool:
        return name in self.named

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.named))


@dataclass(frozen=True)
class Algorithm:
    """A client and a server with their config. `None` stands for the base class."""

    name: str
    client: type | None = None
    server: type | None = None
    options: type | None = None
    client_options: type | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class WithCollation:
    """Registered data, the function that batches its samples, and the index or key of the target."""

    data: object
    collate_fn: Callable[..., object] | None
    target: int | str | None


algorithms: Registry[Algorithm] = Registry("algorithm")
#: Built-in algorithms that are newer than some users' programs, and so give way to a client or server of their name.
giving_way: list[Algorithm] = []
clients: Registry[type] = Registry("client")
servers: Registry[type] = Registry("server")
models: Registry[Any] = Registry("model")
datasets: Registry[Callable[..., Any]] = Registry("data set")
tasks: Registry[Any] = Registry("task")
codecs: Registry[Any] = Registry("codec")
attacks: Registry[type] = Registry("attack")
aggregations: Registry[Any] = Registry("aggregation strategy")
trackers: Registry[Any] = Registry("tracker")
ALL: tuple[Registry[Any], ...] = (
    *(algorithms, clients, servers, models, datasets, tasks, codecs, attacks, aggregations, trackers),
)


def _register(registry: Registry[Any], entry: Any, name: str | None) -> Any:
    if entry is None:
        return lambda decorated: _register(registry, decorated, name)
    if registry in (clients, servers) and not isinstance(entry, type):
        raise ConfigError(f"register_{registry.kind} takes a class, not {entry!r}. Give a name as name='...'.")
    if not callable(entry):
        raise ConfigError(f"register_model takes a class, a factory or an nn.Module, not {entry!r}.")
    registry.add(entry, name)
    return entry


def register_client(client: Any = None, name: str | None = None) -> Any:
    """Register a `BaseClient` subclass: unnamed for the coming runs, or by name. Also a decorator."""
    return _register(clients, client, name)


def register_server(server: Any = None, name: str | None = None) -> Any:
    """Register a `BaseServer` subclass: unnamed for the coming runs, or by name. Also a decorator."""
    return _register(servers, server, name)


def register_model(model: Any = None, name: str | None = None) -> Any:
    """Register a module's class, factory or instance. Also a decorator.

    A class or factory is called with `model_args`, and with `spec` (a `DataSpec`) if it has that parameter.
    """
    return _register(models, model, name)


def register_dataset(
    train_data: Any = None,
    test_data: Any = None,
    val_data: Any = None,
    name: str | None = None,
    *,
    collate_fn: Callable[..., object] | None = None,
    target: int | str | None = None,
    **splits: Any,
) -> Any:
    """Register data, unnamed or by name. The splits may also be given as `train=`, `test=` and `val=`.

    `collate_fn` makes a batch of a list of samples, as for a `DataLoader`. `target` is the index or key of the target
    in a sample, or in what `collate_fn` returns, where that is not (x, y).
    As a decorator it registers a function from the config to a `DataBundle`, or to (train, test).
    """
    given = splits.pop("train", train_data), splits.pop("test", test_data), splits.pop("val", val_data)
    if splits:
        raise ConfigError(
            f"register_dataset takes train, test, val, name, collate_fn and target, not {', '.join(splits)}."
        )
    if not (collate_fn is None or callable(collate_fn)) or not isinstance(target, int | str | None):
        raise ConfigError("register_dataset takes a function as collate_fn, and an index or a key as target.")
    train = given[0]
    if train is None:
        return lambda builder: register_dataset(builder, name=name, collate_fn=collate_fn, target=target)
    is_builder = callable(train) and not hasattr(train, "__getitem__")
    build = train if is_builder else lambda conf: given
    is_plain = collate_fn is None and target is None
    datasets.add(build if is_plain else lambda conf: WithCollation(build(conf), collate_fn, target), name)
    return train


def register_algorithm(
    name: str,
    client: type | None = None,
    server: type | None = None,
    options: type | None = None,
    defaults: Mapping[str, Any] | None = None,
    client_options: type | None = None,
) -> None:
    """Make `algorithm: NAME` available.

    `options` is a dataclass that becomes the config section NAME, and `client_options` one whose fields join the
    `client` section. `defaults` is a partial config that lies under the user's.
    """
    for schema in (options, client_options):
        if schema is not None and not (isinstance(schema, type) and dataclasses.is_dataclass(schema)):
            raise ConfigError(f"The options of algorithm '{name}' must be a dataclass, not {schema!r}.")
    algorithms.add(Algorithm(name, client, server, options, client_options, defaults or {}), name)


def find_algorithm(name: str) -> Algorithm:
    """The algorithm of that name, or one made of the client and the server registered under it."""
    has_classes = name in clients or name in servers
    if name in algorithms and not (has_classes and any(algorithms[name] is newer for newer in giving_way)):
        return algorithms[name]
    if has_classes:
        return Algorithm(name, clients.named.get(name), servers.named.get(name))
    raise ConfigError(f"There is no algorithm named '{name}'. {suggest(name, {*algorithms, *clients, *servers})}")


def pick_class(registry: Registry[type], name: str, default: type | None) -> type | None:
    """The client or server in use: the named one, else an unnamed one that subclasses the algorithm's, else that."""
    if name:
        return registry[name]
    if registry.unnamed is not None and issubclass(registry.unnamed, default or object):
        return registry.unnamed
    return default


def find_mixins(registry: Registry[type], names: Iterable[str]) -> list[type]:
    """Clients or servers by their own names, or by that of the algorithm which they belong to."""
    offered = {name: cls for name, entry in algorithms.named.items() if (cls := getattr(entry, registry.kind))}
    offered |= registry.named
    for name in names:
        if name not in offered:
            raise ConfigError(
                f"{registry.kind}.mixins names '{name}', which is not registered. Use register_{registry.kind}"
                f"(cls, name='{name}'); on the command line, add --import FILE.py. {suggest(name, offered)}"
            )
    return [offered[name] for name in names]
