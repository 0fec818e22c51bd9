"""Checks what an untrusted run folder holds, before any of it is acted on.

A pickle is a program for a small stack machine. It is followed here without making or calling anything, so one that
passes can then be loaded as usual, at any time and in any worker.
"""

import abc
import io
import pickle
import pickletools
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from easyfl_ext.config.settings import flatten
from easyfl_ext.errors import ConfigError
from easyfl_ext.storage import allowed, pickling, values
from easyfl_ext.storage.renamed import present_module
from easyfl_ext.types import Tree

_ADVICE = "If you trust whoever made the folder, add --trust, or trust=True in Python."
_RESOLVER = re.compile(r"(?<!\\)(\\\\)*\$\{.*:", re.DOTALL)
_REMOTE = re.compile(r"://(?<!^sqlite://)(?<!^file://)")
#: The opcodes of protocol 5. Older ones have other ways to name and to call.
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "NONE"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
}
_TUPLES = {"EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_CONTAINERS = {"EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET", "BYTEARRAY8"}
_FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class _RefusedError(Exception):
    """Its text is what the pickle needs, as in "the function os.system"."""


class _Made:
    """Stands for an object that the pickle makes. Only such a one may be filled."""


@dataclass(eq=False)
class _Found:
    """Stands for something that the reader has already."""

    value: Any = None
    name: str = ""


class _Guarded(_Found):
    """One that is safe only where its use can be seen, so it may not be stored or passed on."""


class _Tainted(tuple[Any, ...]):
    """A tuple with something guarded in it."""


def vet_states(states: Iterable[tuple[str, bytes]], model: bytes = b"") -> None:
    """Refuse saved states, each with its owner's label, and a pickled model, that name more than is `allowed`."""
    program = allowed.ReaderProgram()
    if model:
        _vet(model, "the global model", program)
    for label, state in states:
        tree, tensors = values.split(state) if state else ({}, [])
        if "pickled" in tree:
            _vet(values.decode(tree["pickled"], tensors), label, program)


def refuse_resolvers(tree: object, source: Path, key: str = "") -> None:
    """A run stores its config resolved, so a `${oc.env:...}` in one is not its own."""
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            refuse_resolvers(value, source, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, str) and _RESOLVER.search(tree):
        raise ConfigError(f"{key} in {source} calls a resolver: {tree[:80]}. {_ADVICE}")


def addresses(conf: Tree) -> Tree:
    """By key, the servers that a run under this config would call. W&B's settings can also name a program."""
    execution, tracking = conf["execution"], conf["tracking"]
    arguments = flatten({name: tracking["sink_args"].get(name) for name in tracking["sinks"]}, "tracking.sink_args.")
    found = {
        key: value
        for key, value in arguments.items()
        if _REMOTE.search(str(value)) or (".wandb.settings." in key and not isinstance(value, int | float))
    }
    is_named = execution["backend"] == "ray" and execution["address"] not in ("", "auto", "local")
    return found | ({"execution.address": execution["address"]} if is_named else {})


def refuse_addresses(conf: Tree, given: Tree, source: Path) -> None:
    """A cluster's answers are unpickled, and a tracker's server gets the reader's credentials."""
    if keys := [key for key in addresses(conf) if key not in flatten(given)]:
        raise ConfigError(f"Only {source} names the address in {', '.join(keys)}. Give that again. {_ADVICE}")


def _vet(data: bytes, label: str, program: allowed.ReaderProgram) -> None:
    checker = _PickleChecker(program)
    try:
        checker.follow(data)
    except _RefusedError as error:
        what = f"The saved attribute '{checker.attribute}' of" if checker.attribute else "What is saved of"
        raise ConfigError(f"{what} {label} needs {error}, which your program does not define. {_ADVICE}") from None


class _PickleChecker:
    def __init__(self, program: allowed.ReaderProgram) -> None:
        self._program = program
        #: If the pickle is a dict of attributes, the one that was refused.
        self.attribute = ""
        self._has_omegaconf = self._has_resolver = False

    def follow(self, data: bytes) -> None:
        try:
            self._follow(data)
        except (ValueError, TypeError, LookupError, RecursionError):
            raise _RefusedError("a way of pickling") from None

    def _follow(self, data: bytes) -> None:
        stack: list[Any] = []
        memo: list[Any] = []
        marks, frame_end, previous = [0], 0, 0
        refusal, stack_then = None, list[Any]()
        for opcode, argument, place in pickletools.genops(data):
            # The unpickler would read an opcode that crosses the end of its frame otherwise than it is read here.
            if place is None or previous < frame_end < place or (opcode.name == "FRAME" and place < frame_end):
                raise ValueError
            previous = place
            match opcode.name:
                case "PROTO":
                    if argument not in (4, 5):
                        raise ValueError
                case "FRAME":
                    frame_end = place + 9 + int(argument or 0)
                case "MARK":
                    marks.append(len(stack))
                case "MEMOIZE":
                    memo.append(stack[-1])
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[int(argument or 0)])
                case name:
                    taken = opcode.stack_before
                    has_mark = pickletools.markobject in taken
                    start = marks.pop() - taken.index(pickletools.markobject) if has_mark else len(stack) - len(taken)
                    if start < marks[-1]:
                        raise ValueError
                    operands, stack[start:] = stack[start:], []
                    try:
                        result = self._step(name, argument, operands)
                        if self._has_resolver and self._has_omegaconf and not refusal:
                            raise _RefusedError("an OmegaConf resolver")
                    except _RefusedError as error:
                        # Going on to the end of the attribute shows its name.
                        result = _Made()
                        refusal, stack_then = refusal or error, stack_then or [*stack, *operands]
                    if refusal and not stack and name in ("SETITEM", "SETITEMS"):
                        keys = zip(operands[1::2], stack_then[1::2], strict=False)
                        self.attribute = self.attribute or [str(key) for key, then in keys if key is then][-1]
                    stack += [result] * len(opcode.stack_after)
        if refusal:
            raise refusal

    def _step(self, opcode: str, argument: object, operands: list[Any]) -> object:
        if opcode in _LITERALS:
            self._has_resolver |= isinstance(argument, str) and bool(_RESOLVER.search(argument))
            return argument
        if opcode in _TUPLES:
            return (_Tainted if any(isinstance(one, _Guarded | _Tainted) for one in operands) else tuple)(operands)
        if opcode in _CONTAINERS:
            return _Made()
        if opcode in _FILLS:
            return _filled(*operands)
        match opcode, *operands:
            case ("NEWTRUE" | "NEWFALSE",):
                return opcode == "NEWTRUE"
            case "FROZENSET", *items:
                return frozenset(_free(*items))
            case "STACK_GLOBAL", str(module), str(name):
                self._has_omegaconf |= module.startswith("omegaconf")
                return self._judged(allowed.find(module, name), f"{module}.{name}")
            case "REDUCE", _Guarded() as function, tuple(arguments):
                return self._call(function, arguments)
            case "NEWOBJ", _Guarded() as cls, () if self._program.may_fill(cls.value):
                return _Made()
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX" | "STOP", *_:
                _free(*operands)
                return _Made()
            case "BINPERSID" | "POP" | "POP_MARK", *_:
                return _Found()
        raise ValueError

    def _judged(self, value: object, name: str) -> object:
        if value is Ellipsis:  # Among a function's constants.
            return value
        if value is None:
            raise _RefusedError(name)
        return (_Found if self._program.may_call(value) else _Guarded)(value, name)

    def _call(self, function: _Guarded, arguments: tuple[Any, ...]) -> object:
        """The functions that are safe with some arguments alone."""
        program, value = self._program, function.value
        name = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
        match name.removeprefix("cloudpickle.cloudpickle.").removeprefix("easyfl_ext.storage."), *arguments:
            case "builtins.getattr", _Found(value=type() as cls) as owner, str(attribute):
                return self._judged(getattr(cls, attribute, None), f"{owner.name}.{attribute}")
            case "builtins.getattr", _, str(attribute):
                raise _RefusedError(f"the method '{attribute}'")
            case "builtins.type", None | types.EllipsisType():
                return _Found()
            case "_builtin_type", str(kind):
                return self._judged(type if kind == "ClassType" else getattr(types, kind, None), f"types.{kind}")
            case "builtins.code", *_:
                if not program.has_code(code := allowed.CodeKey.of(arguments)):
                    raise _RefusedError("the code of a function")
                return code
            case "subimport", str(module):
                if not program.may_import(present_module(module)):
                    raise _RefusedError(f"the module {module}")
                return _Found(name=module)
            case "functions.new_function", body, closure, _Found(), _, str(module), *script:
                # The code's globals will be this module's.
                if not program.has_functions(present_module(module)):
                    raise _RefusedError(f"the module {module}")
                _free(body, closure, *script)
                return _Made()
            case "functions.fill_function" | "_function_setstate" | "_class_setstate", target, state:
                return _filled(target, state)
            case "_make_skeleton_class", _Found(value=kind), *rest if kind in (type, abc.ABCMeta):
                _free(*rest)
                return _Made()
            case "attributes.new_optimizer", _Found() as cls, _Found() as restored:
                _free(restored, None if program.may_fill(cls.value) else cls)
                return _Made()
            case "pickling.find_class", str(token), str(module), str(name), bytes(definition):
                return self._class(token, module, name, definition)
            case "torch.storage._load_from_bytes", bytes(saved):
                try:
                    torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
                except (pickle.UnpicklingError, RuntimeError, EOFError):
                    raise _RefusedError("more than values in a tensor") from None
                return _Made()
            case "easyfl_ext.weights.named.load_script", _:
                raise _RefusedError("the code of a TorchScript module")
        raise _RefusedError(function.name)

    def _class(self, token: str, module: str, name: str, definition: bytes) -> _Found:
        """A class that was stored with its code. The reader's own takes its place, or else the code must pass."""
        meaning = pickling.meaning_of(token) or self._program.namesake(module, name)
        if meaning is None:
            try:
                _PickleChecker(self._program).follow(meaning := definition)
            except _RefusedError:
                raise _RefusedError(f"the class {module}.{name}") from None
        pickling.pinned[token] = meaning
        return _Found(meaning, name)


def _free(*operands: object) -> tuple[object, ...]:
    """Refuse operands that go where they cannot be followed, if any is guarded."""
    for operand in operands:
        if isinstance(operand, _Guarded):
            raise _RefusedError(operand.name)
        if isinstance(operand, _Tainted):
            _free(*operand)
    return operands


def _filled(target: object, *content: object) -> object:
    _free(target, *content)
    if not isinstance(target, _Made):
        raise _RefusedError(f"a change to {getattr(target, 'name', '') or 'an object of the run'}")
    return target
