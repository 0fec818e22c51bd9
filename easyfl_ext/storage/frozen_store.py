"""A run's frozen weights and the factors of their shifts: each tensor once, in a file that is named by its digest."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import safetensors
from torch import Tensor, nn

from easyfl_ext.errors import StorageError
from easyfl_ext.storage.files import sync_folder, write_weights, writing
from easyfl_ext.storage.run_folder import Digests, RunFolder
from easyfl_ext.types import Tree
from easyfl_ext.weights.copy_on_write import shared_copy
from easyfl_ext.weights.frozen import FrozenReference, FrozenWeights, digest_of, shifted
from easyfl_ext.weights.named import Weights, frozen_tensors, named_tensors

_UNREADABLE = (safetensors.SafetensorError, OSError, StorageError)


def take_apart(model: nn.Module, frozen: FrozenWeights) -> tuple[Weights, Digests, Weights]:
    """The tensors that are not frozen, the digests of those that are, and by digest whatever must be stored."""
    digests, pieces = {}, initial_pieces(frozen)
    for name, tensor in frozen_tensors(model).items():
        if recipe := frozen.recipe_of(tensor):
            digests[name] = list(recipe.digests)
            pieces.update(zip(recipe.digests[1:], recipe.factors, strict=True))
        else:
            digests[name] = [digest_of(tensor)]
            pieces[digests[name][0]] = tensor
    return {name: tensor for name, tensor in named_tensors(model).items() if name not in digests}, digests, pieces


def initial_pieces(frozen: FrozenWeights) -> Weights:
    return {digest: frozen.build(FrozenReference((digest,))) for digest in frozen.to_store(frozen.initial.values())}


def all_of(digests: Digests) -> set[str]:
    return {digest for chain in digests.values() for digest in chain}


class FrozenStore:
    """The folder `frozen`. A finished run leaves there nothing of the initial model that its model file holds."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        #: The files that this object has written, or found to be whole.
        self._whole: set[str] = set()

    def write(self, pieces: Weights) -> None:
        for digest, tensor in pieces.items():
            if not (digest in self._whole and self._path(digest).exists()) and not self.is_whole(digest):
                if not self._folder.frozen.exists():
                    with writing(self._folder.frozen):
                        self._folder.frozen.mkdir()
                        sync_folder(self._folder.path)
                write_weights(self._path(digest), {digest: tensor})
            self._whole.add(digest)

    def is_whole(self, digest: str) -> bool:
        return _read(self._path(digest), digest, digest) is not None

    def read(self, digest: str) -> Tensor:
        tensor = _read(self._path(digest), digest, digest)
        if tensor is None and (names := [name for name, own in self._model_digests().items() if own == [digest]]):
            tensor = _read(self._folder.model, names[0], digest)
        if tensor is None:
            raise StorageError(
                f"One of the run's frozen weights is whole in neither {self._path(digest)} nor "
                f"{self._folder.model.name}, and building the model does not give it. Restore it from a copy."
            )
        return tensor

    def weights(self, digests: Digests, frozen: FrozenWeights) -> Weights:
        """Undo `take_apart` for the frozen tensors."""
        weights = {}
        for name, chain in digests.items():
            recipe = FrozenReference(tuple(chain), tuple(map(self.read, chain[1:])))
            is_held = chain[0] in frozen
            weights[name] = (
                frozen.build(recipe) if is_held else shared_copy(shifted(self.read(chain[0]), recipe.factors))
            )
        return weights

    def write_model(self, model: nn.Module, frozen: FrozenWeights, summary: Tree, is_final: bool) -> None:
        """A pretrained model's file names its frozen weights. Any other's is a whole `state_dict`."""
        if frozen.pretrained:
            weights, digests, pieces = take_apart(model, frozen)
        else:
            weights, pieces = named_tensors(model), initial_pieces(frozen)
            digests = {name: list(own.digests) for name, own in frozen.recipes_of(model).items() if not own.factors}
        inside = all_of(digests) if is_final and not frozen.pretrained else set()
        # The file that is about to be replaced may have the only copy of some.
        self.write({digest: piece for digest, piece in pieces.items() if digest not in inside})
        self._folder.write_model(weights, summary, digests, ties_once=bool(frozen.pretrained))
        self._delete(map(self._path, inside))

    def read_model(self, frozen: FrozenWeights, needs_all: bool = True) -> tuple[Weights, Tree]:
        """The saved model's tensors, and the server's summary. Without `needs_all`, those that are to be had."""
        weights, summary = self._folder.read_model()
        absent = {name: chain for name, chain in self._model_digests().items() if name not in weights}
        if not needs_all:
            absent = {
                name: chain for name, chain in absent.items() if chain[0] in frozen or self._path(chain[0]).exists()
            }
        return weights | self.weights(absent, frozen), summary

    def keep_only(self, digests: Collection[str]) -> None:
        """Delete whatever neither these nor the model file need."""
        if self._folder.frozen.exists():
            needed = set(map(self._path, {*digests, *all_of(self._model_digests())}))
            self._delete(set(self._folder.frozen.glob("*.safetensors*")) - needed)

    def _delete(self, paths: Iterable[Path]) -> None:
        with writing(self._folder.frozen):
            for path in paths:
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.frozen.rmdir()

    def _model_digests(self) -> Digests:
        try:
            return self._folder.read_model_notes()["frozen"]
        except StorageError:
            return {}

    def _path(self, digest: str) -> Path:
        return self._folder.frozen / f"{Path(digest).name}.safetensors"


def _read(path: Path, name: str, digest: str) -> Tensor | None:
    with suppress(*_UNREADABLE), safetensors.safe_open(path, "pt") as file:
        tensor = file.get_tensor(name).clone()
        return tensor if digest_of(tensor) == digest else None
    return None
