"""A digest of files' bytes. That of large files is remembered for as long as the file system shows no change."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from easyfl_ext.datasets.readers.files import cache_folder

#: Files that are hashed and remembered together. Stored digests depend on it.
_GROUP = 4096
#: A group below so many bytes is read each time.
LEAST_REMEMBERED = 2**26
#: Times on some file systems are as coarse as 2 seconds, so a younger file could change again unseen.
SETTLED_SECONDS = 3
_READERS = 8


def digest_of_files(files: Sequence[str]) -> str:
    """Their names and places do not count, but their order does."""
    groups = (_of_group(files[start : start + _GROUP]) for start in range(0, len(files), _GROUP))
    return hashlib.sha256(b"".join(groups)).hexdigest()


def _of_group(files: Sequence[str]) -> bytes:
    stats = list(map(os.stat, files))
    if sum(stat.st_size for stat in stats) < LEAST_REMEMBERED:
        return hashlib.sha256(b"".join(map(_of_file, files))).digest()
    # Unlike the time of modification, ctime cannot be set back by a program that copies or unpacks.
    stamps = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    key = hashlib.sha256(ascii([list(map(os.path.abspath, files)), stamps]).encode())
    note, is_settled = (
        cache_folder() / "digests" / key.hexdigest(),
        max(stat.st_ctime for stat in stats) < time.time() - SETTLED_SECONDS,
    )
    with suppress(OSError):
        if len(known := note.read_bytes()) == key.digest_size:
            return known
    with ThreadPoolExecutor(_READERS) as readers:
        digest = hashlib.sha256(b"".join(readers.map(_of_file, files))).digest()
    if is_settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(digest)
    return digest


def _of_file(file: str) -> bytes:
    digest = hashlib.sha256()
    # A file that cannot be read is for the turn that needs it to report.
    with suppress(OSError), open(file, "rb", buffering=0) as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.digest()
