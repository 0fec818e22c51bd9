"""A digest of files' bytes. In a large set, each file's is noted for as long as the file system shows no change."""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from easyfl_ext.datasets.readers.files import cache_folder

#: A set below so many bytes is read each time.
LEAST_REMEMBERED = 2**26
#: Times on some file systems are as coarse as 2 seconds, so a younger file could change again unseen.
SETTLED_SECONDS = 3
_READERS = 8


def digest_of_files(files: Sequence[str]) -> str:
    """Their names and places do not count, but their order does."""
    paths = list(map(os.path.abspath, files))
    if sum(map(os.path.getsize, paths)) < LEAST_REMEMBERED:
        digests = {path: _of_file(path) for path in paths}
    else:
        by_folder, digests = defaultdict(list), {}
        for path in paths:
            by_folder[os.path.dirname(path)].append(path)
        with ThreadPoolExecutor(_READERS) as readers:
            for folder, own in by_folder.items():
                digests |= _of_folder(folder, own, readers)
    return hashlib.sha256("".join(digests[path] for path in paths).encode()).hexdigest()


def _of_folder(folder: str, paths: list[str], readers: ThreadPoolExecutor) -> dict[str, str]:
    """By path. A folder has one note, so that another seed's split of its files finds them there too."""
    note, known = cache_folder() / "digests" / hashlib.sha256(os.fsencode(folder)).hexdigest(), {}
    with suppress(OSError, ValueError):
        known = json.loads(note.read_bytes())
    settled = (time.time() - SETTLED_SECONDS) * 1e9
    # Unlike the time of modification, ctime cannot be set back by a program that copies or unpacks.
    stamps = {path: [(s := os.stat(path)).st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for path in paths}
    digests = {path: known[path][0] for path in paths if path in known and known[path][1:] == stamps[path]}
    if new := [path for path in paths if path not in digests]:
        digests |= zip(new, readers.map(_of_file, new), strict=True)
        known |= {path: [digests[path], *stamps[path]] for path in new if digests[path] and stamps[path][-1] < settled}
        with suppress(OSError):
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            note.write_text(json.dumps(known))
    return digests


def _of_file(file: str) -> str:
    """Empty if it cannot be read, which is for the turn that needs it to report."""
    digest = hashlib.sha256()
    with suppress(OSError), open(file, "rb", buffering=0) as stream:
        while block := stream.read(2**20):
            digest.update(block)
        return digest.hexdigest()
    return ""
