"""A site's record of what it has been asked, and has answered, in one masked run."""

import json
import os
from contextlib import suppress
from pathlib import Path

from easyfl_ext.storage.files import PRIVATE, write_atomically, writing


class Answered:
    """Names that each keep the first text that they were given. The site's lock guards the file."""

    def __init__(self, file: Path) -> None:
        self._file, self._read, self._texts = file, 0, dict[str, str]()
        if not file.exists():
            write_atomically(file, mode=PRIVATE)

    def __contains__(self, name: str) -> bool:
        with open(self._file, "rb") as file:
            file.seek(self._read)
            lines, self._read = file.read().splitlines(), file.tell()
        for line in lines:
            # A line that a kill has cut short was never answered.
            with suppress(ValueError):
                self._texts.setdefault(*json.loads(line))
        return name in self._texts

    def first(self, name: str, text: str) -> str:
        """The name's first text, which is this one if it has had none."""
        if name not in self:
            with writing(self._file), open(self._file, "ab") as file:
                file.write(b"\n" + json.dumps([name, text]).encode())
        return self._texts.setdefault(name, text)

    def sync(self) -> None:
        """Before an answer leaves."""
        with writing(self._file), open(self._file, "ab") as file:
            os.fsync(file.fileno())
