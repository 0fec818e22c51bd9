"""Names for clients, servers, models, data sets, tasks, codecs and algorithms."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.inspection import is_built_in
from easyfl_ext.version import predates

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
#: The entries of `datasets` that give ready data, and so read no key of the config.
fixed_data: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
#: EasyFL's own names. There a registration wins over them, and its MAS application counts on that.
_EASYFL_LABELS = ("xception", "rnn", "simple_cnn", "femnist", "shakespeare")
#: In a run of format 1 or 2, these names too only labelled what was registered without a name.
_STORED_LABELS = ("hf", "text", "timm", "tox21")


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
    """Register a `BaseClient` subclass: unnamed for the coming runs, or by name. Also a decorator.

    Args:
        client: The class. With a name it may also be a mixin.
        name: What `client.name`, `client.mixins` or `algorithm` calls it.
    """
    return _register(clients, client, name)


def register_server(server: Any = None, name: str | None = None) -> Any:
    """Register a `BaseServer` subclass: unnamed for the coming runs, or by name. Also a decorator.

    Args:
        server: The class. With a name it may also be a mixin.
        name: What `server.name`, `server.mixins` or `algorithm` calls it.
    """
    return _register(servers, server, name)


def register_model(model: Any = None, name: str | None = None) -> Any:
    """Register a module's class, factory or instance. Also a decorator.

    Args:
        model: A class or factory is called with `model_args`, and with `spec` (a `DataSpec`) if it has that parameter.
        name: What the key `model` calls it. Without one, it is the model of the coming runs.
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
    """Register data. As a decorator it registers a function from the config to a `DataBundle`, or to (train, test).

    Args:
        train_data: The training data, pooled or by client; or a `DataBundle`, or such a function.
        test_data: The test data.
        val_data: The validation data.
        name: What `data.dataset` calls it. Without one, it is the data of the coming runs.
        collate_fn: Makes a batch of a list of samples, as for a `DataLoader`.
        target: The index or key of the target in a sample, or in what `collate_fn` returns, where that is not (x, y).
        **splits: `train=`, `test=` and `val=`, in place of the first three.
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
    entry = build if is_plain else lambda conf: WithCollation(build(conf), collate_fn, target)
    datasets.add(entry, name)
    if not is_builder:
        fixed_data.add(entry)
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

    Args:
        name: The algorithm's name, and that of its config section.
        client: A `BaseClient` subclass. Its hooks call `super()`, so that it can be a mixin too.
        server: The same for `BaseServer`.
        options: A dataclass that becomes the config section NAME.
        defaults: A partial config that lies under the user's.
        client_options: A dataclass whose fields join the `client` section.
    """
    for schema in (options, client_options):
        if schema is not None and not (isinstance(schema, type) and dataclasses.is_dataclass(schema)):
            raise ConfigError(f"The options of algorithm '{name}' must be a dataclass, not {schema!r}.")
    algorithms.add(Algorithm(name, client, server, options, client_options, defaults or {}), name)


def find_algorithm(name: str) -> Algorithm:
    """The algorithm of that name, or one made of the client and the server registered under it."""
    if name in algorithms and not (predates(3) and _has_namesake(algorithms[name])):
        return algorithms[name]
    if name in clients or name in servers:
        return Algorithm(name, clients.named.get(name), servers.named.get(name))
    raise ConfigError(f"There is no algorithm named '{name}'. {suggest(name, {*algorithms, *clients, *servers})}")


def _has_namesake(algorithm: Algorithm) -> bool:
    """A stored run's `algorithm` may mean the user's classes of that name, from before it was a built-in's."""
    halves = (
        (clients.named.get(algorithm.name), algorithm.client),
        (servers.named.get(algorithm.name), algorithm.server),
    )
    namesakes = [(cls, half) for cls, half in halves if cls]
    return bool(namesakes) and not any(half and issubclass(cls, half) for cls, half in namesakes)


def belongs_to_algorithm(cls: type) -> bool:
    """Whether a class is a registered algorithm's client or server, or a base of one."""
    halves = (half for entry in algorithms.named.values() for half in (entry.client, entry.server) if half)
    return any(cls in half.__mro__ for half in halves)


def means_unnamed(registry: Registry[Any], name: str) -> bool:
    """Whether a config with this name for its model or data gets the unnamed one. Then the name is only a label."""
    is_label = name in _EASYFL_LABELS or (predates(3) and name in _STORED_LABELS)
    return registry.unnamed is not None and (name not in registry or (is_label and is_built_in(registry[name])))


def classes_in_use(registry: Registry[type], algorithm: Algorithm, section: Mapping[str, Any]) -> list[type]:
    """The mixins and the class behind them, for the config's section `client` or `server`."""
    picked = pick_class(registry, section["name"], getattr(algorithm, registry.kind))
    return [*find_mixins(registry, section["mixins"]), *filter(None, [picked])]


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
