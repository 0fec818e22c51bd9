"""Light stand-ins for clients, which exist only while they have a turn."""

from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import Any, Protocol, overload


class ClientStates(Protocol):
    """A handle's way to its client."""

    def read_attribute(self, cid: str, name: str) -> object: ...

    def write_attribute(self, cid: str, name: str, value: object) -> None: ...


class ClientHandle:
    """`cid` is free. Any other attribute is read from, or written to, the client's saved state.

    A value that is read is a copy: to change it, assign it back. Only a simulation offers this.
    """

    __slots__ = ("_federation", "cid")
    _federation: ClientStates
    cid: str

    def __init__(self, federation: ClientStates, cid: str) -> None:
        object.__setattr__(self, "_federation", federation)
        object.__setattr__(self, "cid", cid)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        return self._federation.read_attribute(self.cid, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._federation.write_attribute(self.cid, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return ClientHandle, (self._federation, self.cid)

    def __deepcopy__(self, memo: object) -> "ClientHandle":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClientHandle) and other.cid == self.cid

    def __hash__(self) -> int:
        return hash(self.cid)

    def __repr__(self) -> str:
        return f"<client {self.cid!r}>"


def cid_of(client: object) -> str:
    """The id of a client that a server gives as a handle or as an id."""
    return str(getattr(client, "cid", client))


class ClientList(MutableSequence[ClientHandle]):
    """Every client, in the data set's order. It holds only their ids, and a server may treat it as a list."""

    def __init__(self, federation: ClientStates, cids: Sequence[str]) -> None:
        self._federation, self._cids = federation, cids
        self.is_changed = False

    def __len__(self) -> int:
        return len(self._cids)

    def __iter__(self) -> Iterator[ClientHandle]:
        return (ClientHandle(self._federation, cid) for cid in self._cids)

    @overload
    def __getitem__(self, index: int) -> ClientHandle: ...

    @overload
    def __getitem__(self, index: slice) -> list[ClientHandle]: ...

    def __getitem__(self, index: int | slice) -> ClientHandle | list[ClientHandle]:
        if isinstance(index, slice):
            return [self[place] for place in range(*index.indices(len(self)))]
        return ClientHandle(self._federation, self._cids[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._own_cids()[index] = list(map(cid_of, value)) if isinstance(index, slice) else cid_of(value)

    def __delitem__(self, index: int | slice) -> None:
        del self._own_cids()[index]

    def insert(self, index: int, value: ClientHandle) -> None:
        self._own_cids().insert(index, cid_of(value))

    def copy(self) -> list[ClientHandle]:
        return list(self)

    def __copy__(self) -> list[ClientHandle]:
        return list(self)

    def __deepcopy__(self, memo: object) -> list[ClientHandle]:
        return list(self)

    def sort(self, *, key: Callable[[ClientHandle], Any], reverse: bool = False) -> None:
        self[:] = sorted(self, key=key, reverse=reverse)

    def _own_cids(self) -> list[str]:
        """The ids as a list that may change. Until the first change they are the data set's own."""
        if not (self.is_changed and isinstance(self._cids, list)):
            self._cids, self.is_changed = list(self._cids), True
        return self._cids
