"""A site's client states: each is staged under a new name, and counts once the server names it."""

import re
import secrets
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from easyfl_ext.messages import MessageError
from easyfl_ext.storage.files import sync_folder, write_atomically, writing

#: The round that made a state, and a random part. The empty name is that of a client without a state.
NAME = re.compile(r"(\d{1,12}-[0-9a-f]{32})?")


class StagedStates:
    """A file is never changed, so a turn that is run twice, or a server that goes back, finds what it names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def stage(self, state: bytes | None, round_id: int, mark: str = "") -> str:
        """With a `mark`, on which all sites agree, so does the name, and even no state gets one."""
        if state is None and not mark:
            return ""
        if not self._folder.exists():
            with writing(self._folder):
                self._folder.mkdir()
                sync_folder(self._folder.parent)
        name = f"{round_id}-{mark[:32] or secrets.token_hex(16)}"
        write_atomically(self._folder / name, _checksum(state or b""), state or b"")
        return name

    def read(self, name: str) -> bytes | None:
        if not name:
            return None
        path = self._folder / name
        content = path.read_bytes() if NAME.fullmatch(name) and path.is_file() else b""
        if _checksum(state := content[4:]) != content[:4]:
            raise MessageError("the client's state that it names is missing or damaged. Restore the site's folder")
        return state or None

    def has(self, name: str) -> bool:
        return bool(name and NAME.fullmatch(name)) and (self._folder / name).is_file()

    def all_whole(self) -> Iterator[bytes]:
        contents = (path.read_bytes() for path in self._folder.glob("[0-9]*-*"))
        return (content[4:] for content in contents if content[4:] and _checksum(content[4:]) == content[:4])

    def keep_only(self, names: Collection[str], round_id: int) -> None:
        """Those of this round and later ones stay too, as the request may be older than they are."""
        for path in self._folder.glob("[0-9]*-*"):
            if path.name not in names and int(path.name.partition("-")[0]) < round_id:
                path.unlink(missing_ok=True)


def _checksum(state: bytes) -> bytes:
    return zlib.crc32(state).to_bytes(4, "little")
