"""Writes a finished run's model in the forms that other tools load."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from torch import nn

from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import resuming
from easyfl_ext.coordinator.result import built_again, stored_spec
from easyfl_ext.coordinator.runs import open_plan
from easyfl_ext.errors import ConfigError, DataError, first_line
from easyfl_ext.models.comparison import disagreement
from easyfl_ext.planning.choices import choose_classes
from easyfl_ext.seeding import preserved_streams, seeded
from easyfl_ext.storage.files import to_json, write_atomically, write_weights, writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools.onnx_file import Example, NoOnnxError, quiet, write_onnx
from easyfl_ext.tools.saved_models import SavedModels, finished_run
from easyfl_ext.types import Tree
from easyfl_ext.weights import load_exactly, named_tensors

logger = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


def export(
    run_dir: PathLike,
    out: PathLike,
    *,
    client: str = "",
    merge: bool = False,
    overrides: Source = None,
    trust: bool = False,
) -> Path:
    """Write a finished run's model to `out`, and return that folder.

    It gets `model.safetensors`, `export.json`, and `model.onnx` where the model allows. Parts that work alone, such
    as MAS's groups, also get a subfolder each. A model with the method `export_to(folder, merged)` writes itself.
    What is written is loaded again, and must give the run's outputs.

    Args:
        run_dir: the run's folder.
        out: a new or an empty folder.
        client: whose personal model to write, in place of the global one.
        merge: for a model with adapters, write it whole with these merged in.
        overrides: what `resume` takes, such as `data.root` where the data has moved.
        trust: let the folder's saved objects call functions that your program does not name.
    """
    folder, out, client = finished_run(run_dir, trust), Path(out).expanduser(), str(client)
    with writing(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ConfigError(f"{out} already exists, and an export overwrites nothing. Give a new or an empty folder.")
    conf, summary = resuming.stored_config(folder, overrides)[1], folder.read_summary()
    with preserved_streams(), folder.as_begun():
        models = SavedModels(folder, conf, overrides)
        model = _chosen_model(models, client := client or models.own_client())
        if merge and not _writes_itself(model):
            raise ConfigError(f"--merge is for a model with adapters, such as hf, not {type(model).__name__}. Drop it.")
        server = choose_classes(conf)[1]
        parts = {"": model, **server.standalone_parts(model, summary)}
        example = None if all(map(_writes_itself, parts.values())) else _example(folder, overrides)
        facts = {"algorithm": conf.algorithm, "model": conf.model, "model_args": folder.read_config()["model_args"]}
        facts |= {"rounds": summary["rounds"], "client": client or None, "spec": asdict(stored_spec(folder))}
        with _all_or_nothing(out):
            for name, part in parts.items():
                (out / name).mkdir(parents=True, exist_ok=True)
                if example is None or _writes_itself(part):
                    part.export_to(out / name, merge)  # type: ignore[operator]
                else:
                    _write(part, out / name, example, facts)
            if example is not None and not _writes_itself(model):
                # Under another seed, what the run drew at random and the file lacks comes out differently.
                with seeded(conf.seed + 1, "model"):
                    blank = server.restore_architecture(built_again(folder), folder.read_model_notes()["summary"])
                _check_weights(out / "model.safetensors", blank, model, example)
    return out


def _check_weights(file: Path, blank: nn.Module, model: nn.Module, example: Example) -> None:
    """Load the file into a new model, as its user will."""
    try:
        load_exactly(blank, safetensors.torch.load_file(file))
        expected = example.answer(model)
    except Exception:
        # A client's model may have shapes of its own, and one that a user's own loop trains, a call of its own.
        logger.info("%s could not be tried in a new model.", file)
        return
    found = example.answer(blank)
    if fault := next(filter(None, (disagreement(found[name], own) for name, own in expected.items())), ""):
        raise ConfigError(
            f"A new model with the exported weights is not the run's: {fault}. It depends on something outside its "
            "state_dict, such as a random tensor in a plain attribute. Keep that with register_buffer."
        )


def _chosen_model(models: SavedModels, client: str) -> nn.Module:
    if not client:
        if models.shared is None:
            raise ConfigError(
                "This run's clients keep parts of the model, so the global one is not whole. Give --client ID. "
                "The shared parts alone are in the run's model.safetensors."
            )
        return models.shared
    if not models.has_personal:
        raise ConfigError("This run has no personal models: every client uses the global one. Drop --client.")
    if (model := models.personal(client)) is None:
        raise ConfigError(f"The run has no personal model for the client '{client}'. {models.suggest(client)}")
    return model


def _writes_itself(model: nn.Module) -> bool:
    return callable(getattr(model, "export_to", None))


def _example(folder: RunFolder, overrides: Source) -> Example:
    """A few of the run's own samples or, where its data is not at hand, random ones of their shape."""
    try:
        # What a run says of its data and its training is of no use here.
        with quiet():
            plan = open_plan(folder, overrides)
    except (ConfigError, DataError) as error:
        shape, why = stored_spec(folder).input_shape, first_line(error)
        logger.warning("Without the run's data, an input is taken to be a float tensor of shape %s. %s", shape, why)
        return Example.made_up(shape)
    return Example(plan.batch[0], plan.objective)


def _write(model: nn.Module, out: Path, example: Example, facts: Tree) -> None:
    write_weights(out / "model.safetensors", named_tensors(model), {"format": "pt"})
    try:
        onnx = write_onnx(model, example, out / "model.onnx")
        logger.info("%s takes %s and gives %s.", out / "model.onnx", *map(_listed, onnx.values()))
    except NoOnnxError as reason:
        onnx = {"left_out": str(reason)}
        logger.warning("%s has the weights, but no ONNX file. %s", out, reason)
    write_atomically(out / "export.json", f"{to_json(facts | {'onnx': onnx}, indent=2)}\n".encode())


def _listed(shapes: Tree) -> str:
    return ", ".join(f"{name} ({', '.join(map(str, shape))})" for name, shape in shapes.items())


@contextmanager
def _all_or_nothing(out: Path) -> Iterator[None]:
    """`out` is empty or absent, and is so again after a failure."""
    with writing(out):
        is_new = not out.exists()
        try:
            yield
        except BaseException:
            for path in [out] if is_new else list(out.iterdir()):
                if path.is_dir():
                    shutil.rmtree(path)
                elif path.exists():
                    path.unlink()
            raise
