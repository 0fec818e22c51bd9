"""A checkpoint is one file, written atomically: the model, the server, and where each client's state lies."""

import logging
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from easyfl_ext.errors import StorageError
from easyfl_ext.storage import values
from easyfl_ext.storage.files import PARTIAL_SUFFIX, PRIVATE, require_held, write_atomically
from easyfl_ext.storage.frozen_store import FrozenStore, all_of
from easyfl_ext.storage.run_folder import Digests, RunFolder, check_format, config_digest
from easyfl_ext.storage.state_store import Location, StateStore
from easyfl_ext.types import Tree
from easyfl_ext.version import FORMAT
from easyfl_ext.weights import Weights
from easyfl_ext.weights.copy_on_write import memory_of

logger = logging.getLogger(__name__)
_CHECKSUM = struct.Struct("<I")


@dataclass
class Checkpoint:
    """A run after `rounds` rounds. `facts` are plain values, and `log_sizes` the length of each log by file name."""

    rounds: int
    weights: Weights
    facts: Tree
    log_sizes: dict[str, int]
    states: dict[str, Location] = field(default_factory=dict)
    #: The model's frozen weights, which are not among `weights`, and those of the initial model. Format 1 has neither.
    frozen: Digests = field(default_factory=dict)
    initial: dict[str, str] | None = None
    #: Before it is saved: by digest, the tensors that the run must store for these.
    pieces: Weights = field(default_factory=dict)

    def needs(self) -> set[str]:
        """The names of its clients' state files, and the digests of its frozen tensors."""
        return {*(place.file for place in self.states.values()), *all_of(self.frozen), *(self.initial or {}).values()}


class _DamagedError(Exception):
    pass


class CheckpointShelf:
    """The checkpoints of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._frozen = folder, FrozenStore(folder)
        self._needs: dict[Path, set[str]] = {}

    def save(self, checkpoint: Checkpoint, store: StateStore, keep: int) -> None:
        """Make the store and then the checkpoint durable, and only then drop what older ones alone needed."""
        require_held(self._folder.path)
        checkpoint.states = store.make_durable()
        self._frozen.write(checkpoint.pieces)
        tensors: list[Tensor] = []
        tree = {
            "format": FORMAT,
            "rounds": checkpoint.rounds,
            "weights": _encode_weights(checkpoint.weights, tensors),
            "facts": values.encode(checkpoint.facts, tensors),
            "log_sizes": checkpoint.log_sizes,
            "states": checkpoint.states,
            "frozen": checkpoint.frozen,
            "initial": checkpoint.initial,
        }
        blob, path = values.join(tree, tensors), self._folder.checkpoints / f"round-{checkpoint.rounds:08d}.ckpt"
        write_atomically(path, _CHECKSUM.pack(zlib.crc32(blob)), blob, mode=PRIVATE)
        self._needs[path] = checkpoint.needs()
        for old in self._paths()[:-keep]:
            old.unlink()
        self.release(store)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, with every state that it names, or None for round 0."""
        paths = self._paths()
        for path in reversed(paths):
            try:
                checkpoint = _read(path)
                _verify_states(checkpoint, self._folder.states)
                self._verify_frozen(checkpoint)
                self._check_origin(checkpoint, path)
                return checkpoint
            except _DamagedError as error:
                logger.warning("The checkpoint %s is damaged (%s). Going back to the one before.", path, error)
        if len(paths) > 1:
            raise StorageError(
                f"Every checkpoint in {self._folder.checkpoints} is damaged. Restore them from a copy, "
                "or delete the .ckpt files to run again from round 0."
            )
        return None

    def final(self) -> Checkpoint:
        """The newest checkpoint, which for a finished run must be that of its last round."""
        checkpoint, summary = self.latest(), self._folder.read_summary()
        if checkpoint is None or (summary["status"] == "finished" and checkpoint.rounds != summary["rounds"]):
            raise StorageError(
                f"The clients' final states are in the last checkpoint, which {self._folder.checkpoints} lacks."
            )
        return checkpoint

    def discard_after(self, rounds: int, store: StateStore) -> None:
        """Remove whatever was written after the checkpoint that a run goes on from."""
        for path in self._paths():
            if int(path.stem.removeprefix("round-")) > rounds:
                path.unlink()
        for folder in (self._folder.path, self._folder.checkpoints):
            for partial in folder.glob(f"*{PARTIAL_SUFFIX}"):
                partial.unlink()
        self.release(store)

    def release(self, store: StateStore) -> None:
        """Delete the states and the frozen tensors that nothing needs any more."""
        self._needs = {path: self._needs_of(path) for path in self._paths()}
        needed = set[str]().union(*self._needs.values())
        store.keep_only(needed)
        self._frozen.keep_only(needed)

    def _verify_frozen(self, checkpoint: Checkpoint) -> None:
        """The initial weights have other sources, and an older checkpoint would need them too."""
        for digest in sorted(all_of(checkpoint.frozen).difference((checkpoint.initial or {}).values())):
            if not self._frozen.is_whole(digest):
                raise _DamagedError(f"the tensor {digest} in {self._folder.frozen} is missing or changed")

    def _check_origin(self, checkpoint: Checkpoint, path: Path) -> None:
        made_under = checkpoint.facts.get("config")
        if made_under is not None and made_under not in map(config_digest, self._folder.written_configs()):
            raise StorageError(
                f"{path} was made under another config than {self._folder.config.name} and "
                f"{self._folder.manifest.name} hold. Restore the files that belong to one run."
            )

    def _needs_of(self, path: Path) -> set[str]:
        if path in self._needs:
            return self._needs[path]
        try:
            return _read(path).needs()
        except _DamagedError:
            return set()

    def _paths(self) -> list[Path]:
        return sorted(self._folder.checkpoints.glob(f"round-{'[0-9]' * 8}.ckpt"))


def _encode_weights(weights: Weights, tensors: list[Tensor]) -> Tree:
    """What `values.encode` gives, but with all the names of a tied tensor at one place."""
    places: dict[object, object] = {}
    entries = []
    for name, value in weights.items():
        memory = memory_of(value)
        if memory not in places:
            places[memory] = values.encode(value.detach(), tensors)
        entries.append([name, places[memory]])
    return {"dict": entries}


def _read(path: Path) -> Checkpoint:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _DamagedError(error.strerror) from None
    blob = content[_CHECKSUM.size :]
    if not blob or _CHECKSUM.unpack_from(content)[0] != zlib.crc32(blob):
        raise _DamagedError("its checksum is wrong")
    tree, tensors = values.split(blob)
    check_format(tree["format"], path)
    states = {cid: Location(*place) for cid, place in tree["states"].items()}
    weights, facts = values.decode(tree["weights"], tensors), values.decode(tree["facts"], tensors)
    return Checkpoint(
        tree["rounds"], weights, facts, tree["log_sizes"], states, tree.get("frozen", {}), tree.get("initial")
    )


def _verify_states(checkpoint: Checkpoint, folder: Path) -> None:
    for location in checkpoint.states.values():
        try:
            is_whole = (
                Path(location.file).name == location.file and zlib.crc32(location.read(folder)) == location.checksum
            )
        except StorageError:
            is_whole = False
        if not is_whole:
            raise _DamagedError(f"a client's state in {location.file} is missing or changed")
