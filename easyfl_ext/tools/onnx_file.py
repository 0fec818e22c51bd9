"""A model as an ONNX graph, with named inputs and outputs, for any batch size and sequence length that it takes."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from easyfl_ext.errors import ConfigError, first_line, import_extra
from easyfl_ext.models.comparison import disagreement
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.nested import Inputs, entries, held_tensors, list_tensors, map_tensors
from easyfl_ext.torch_internals import original_module
from easyfl_ext.training.batches import move_batch
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import floating_type


class NoOnnxError(Exception):
    """Says why a model has no ONNX file."""


@dataclass(frozen=True)
class Example:
    """A batch's inputs, and the run's way to call a model on them and to find its answer."""

    inputs: Inputs
    objective: Objective

    @classmethod
    def made_up(cls, shape: tuple[int, ...]) -> "Example":
        return cls(torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)), Objective({}))

    @torch.no_grad()
    def answer(self, model: nn.Module) -> dict[str, Tensor]:
        """The model's answer in evaluation mode, with the same draws each time."""
        inputs = move_batch((self.inputs,), "cpu", floating_type(model))[0]
        with seeded(0, "export"):
            output = self.objective.call(model.eval(), map_tensors(torch.clone, inputs))
        return _answer_in(output, self.objective)


class _OnTensors(nn.Module):
    """The model as a function from the example's tensors to those of its answer."""

    def __init__(self, model: nn.Module, inputs: Inputs, objective: Objective) -> None:
        super().__init__()
        self.model, self._form, self._objective = model, map_tensors(lambda _: torch.empty(0), inputs), objective

    def answer(self, *tensors: Tensor) -> dict[str, Tensor]:
        given, objective = iter(tensors), self._objective
        return _answer_in(objective.call(self.model, map_tensors(lambda _: next(given), self._form)), objective)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.answer(*tensors).values())


def _answer_in(output: object, objective: Objective) -> dict[str, Tensor]:
    answer = objective.answer(output)
    if objective.is_multi_task and isinstance(answer, Mapping):
        answer = {task: objective.answer(own, task) for task, own in answer.items()}
    return _by_name(answer, "output")


def write_onnx(model: nn.Module, example: Example, path: Path) -> Tree:
    """Returns the shapes of the graph's `inputs` and `outputs`, by name. Raises `NoOnnxError`."""
    try:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "export")
    except ConfigError as error:
        raise NoOnnxError(error) from None
    inputs = move_batch((example.inputs,), "cpu", floating_type(model))[0]
    named = _by_name(inputs, "input")
    if not named or len(held_tensors(inputs)) != len(list_tensors(inputs)):
        raise NoOnnxError(f"ONNX takes tensors, and the model takes a {type(inputs).__name__} that is more than those.")
    function = _OnTensors(original_module(model), inputs, example.objective).eval()
    # The exporter would take two equal views of one tensor for one input.
    tensors = tuple(tensor.clone() for tensor in named.values())
    try:
        with torch.no_grad(), quiet():
            outputs = [f"{name}_output" if name in named else name for name in function.answer(*tensors)]
            shapes = (tuple(_free_axes(function, tensors)),)
            program = torch.onnx.export(
                function, tensors, input_names=list(named), output_names=outputs, dynamic_shapes=shapes, dynamo=True
            )
    except Exception as error:
        cause = error.__cause__ or error
        raise NoOnnxError(f"Torch cannot export the model: {type(cause).__name__}: {first_line(cause)[:300]}") from None
    assert program is not None
    graph = program.model.graph
    for node in graph.all_nodes():
        # Tracebacks, with this machine's paths.
        node.metadata_props.clear()
    program.save(path)
    if fault := _fault_of(path, function, named):
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()
        raise NoOnnxError(fault)
    sides = {"inputs": graph.inputs, "outputs": graph.outputs}
    return {
        side: {value.name: [size if isinstance(size, int) else "any" for size in value.shape or ()] for value in values}
        for side, values in sides.items()
    }


@torch.no_grad()
def _fault_of(path: Path, function: _OnTensors, named: dict[str, Tensor]) -> str:
    """Run the file on the example, and at other sizes of each axis that it calls free. Empty if it is the model."""
    runtime = import_extra("onnxruntime", "export")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        shapes = {entry.name: entry.shape for entry in session.get_inputs()}
        for inputs in _at_other_sizes(named, shapes):
            try:
                expected = function(*(tensor.clone() for tensor in inputs.values()))
            except Exception:
                continue  # The model does not take that size either.
            found = session.run(None, {name: inputs[name].contiguous().numpy() for name in shapes})
            for values, own in zip(found, expected, strict=True):
                if fault := disagreement(torch.tensor(values), own):
                    return f"The graph that torch made is not the model: {fault}."
    except Exception as error:  # ONNX Runtime's kinds have no common base.
        return f"ONNX Runtime cannot run the graph that torch made: {first_line(error)[:300]}"
    return ""


def _at_other_sizes(named: dict[str, Tensor], shapes: Mapping[str, Sequence[object]]) -> Iterator[dict[str, Tensor]]:
    yield named
    free = {
        (axis, named[name].shape[axis])
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if not isinstance(size, int)
    }
    for axis, size in sorted(free):
        for other in (1, 2 * size + 1):
            rows = torch.arange(other) % max(size, 1)
            yield {
                name: own.index_select(axis, rows) if own.shape[axis : axis + 1] == (size,) else own
                for name, own in named.items()
            }


def _free_axes(function: _OnTensors, tensors: Sequence[Tensor]) -> list[dict[int, object]]:
    """For each tensor the batch's axis and, but in images, those on which the model also takes another length."""
    axes = [dict(enumerate(tensor.shape[1:], 1)) if tensor.ndim < 4 else {} for tensor in tensors]
    free: list[dict[int, object]] = [{0: torch.export.Dim.AUTO} if tensor.ndim else {} for tensor in tensors]
    # Tokens and their mask change together.
    for axis, size in {pair for own in axes for pair in own.items()}:
        places = [place for place, own in enumerate(axes) if own.get(axis) == size]
        for rows in (torch.arange(size - 1), torch.arange(size + 1) % max(size, 1)):
            with suppress(Exception):
                function(*(own.index_select(axis, rows) if at in places else own for at, own in enumerate(tensors)))
                for place in places:
                    free[place][axis] = torch.export.Dim.AUTO
    return free


def _by_name(value: object, name: str, is_top: bool = True) -> dict[str, Tensor]:
    """Nested tensors in order, each named by its keys."""
    if isinstance(value, Tensor):
        return {name: value}
    named: dict[str, Tensor] = {}
    for key, item in entries(value).items():
        named |= _by_name(item, key if is_top and isinstance(key, str) else f"{name}_{key}", is_top=False)
    return named


@contextmanager
def quiet() -> Iterator[None]:
    """No log line, warning or print. The exporter would show its progress, and whole graphs where it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
