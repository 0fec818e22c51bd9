"""Torch's private names are in one module, and a run does without them."""

import ast
import os
import subprocess
import sys

import torch

from tests.support import REPOSITORY, assert_identical, register_problem, run, seeded_model

PACKAGE = REPOSITORY / "easyfl_ext"
#: It lists what pickles name, and uses none of it.
EXEMPT = {PACKAGE / "torch_internals.py", PACKAGE / "storage" / "allowed.py"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names(source):
    """Those under torch's modules, and those of its modules and tensors on any object but `self`."""
    of_objects = {*dir(torch.nn.Module()), *dir(torch.Tensor), "_orig_mod"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or alias.name}.{alias.name}".split(".")
                yield from (part for part in parts if parts[0] == "torch" and is_private(part))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in ("torch", "nn") or (node.attr in of_objects and owner != "self"):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in of_objects and is_private(node.value):
            yield node.value


def test_no_other_module_names_one():
    sample = "from torch.utils._pytree import x; torch._C.f(); tensor._version; getattr(model, '_orig_mod'); a._own"
    assert set(private_names(sample)) == {"_pytree", "_C", "_version", "_orig_mod"}
    files = set(PACKAGE.rglob("*.py")) - EXEMPT
    found = {f"{file.relative_to(PACKAGE)}: {name}" for file in files for name in private_names(file.read_text())}
    assert found == set()


WITHOUT_THEM = """
import torch
from torch.nn.modules import batchnorm, conv
from torch.utils import _python_dispatch, _pytree, flop_counter

for name in dir(torch):
    if name.startswith("_foreach_") or name == "_lazy_clone":
        delattr(torch, name)
del torch._C._data_address, torch._C._is_cow_tensor, torch._C._storage_Use_Count, torch._utils._flatten_dense_tensors
# Torch's own code needs these, so they are gone only while the package looks for them.
needed = [(batchnorm, "_BatchNorm"), (batchnorm, "_NormBase"), (conv, "_ConvNd"), (_pytree, "tree_flatten")]
hidden = [(owner, name, vars(owner).pop(name)) for owner, name in [*needed, (_python_dispatch, "TorchDispatchMode")]]
import easyfl_ext
for entry in hidden:
    setattr(*entry)

from easyfl_ext.torch_internals import tree_map_tensors
nested = tree_map_tensors(torch.Tensor.tolist, {"a": [torch.ones(1), (None, torch.zeros(()))], "b": 3})
assert nested == {"a": [[1.0], (None, 0.0)], "b": 3}

from tests.training.test_torch_internals import results
torch.save(results(), "results.pt")
"""


def results():
    model = seeded_model(norm=True)
    model.encoder[0].requires_grad_(False)
    register_problem(model)
    optimizer = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
    plain = run({"client.optimizer": optimizer, "server.clip_norm": 0.1}, algorithm="fedprox")
    register_problem()
    return plain.model.state_dict(), plain.metrics, run({"execution.batched": True}).model.state_dict()


def test_a_run_without_them_gives_the_same_weights():
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], env={**os.environ, "PYTHONPATH": str(REPOSITORY)}, check=True)
    without, expected = torch.load("results.pt"), results()
    assert_identical(without[0], expected[0])
    assert without[1] == expected[1]
    assert_identical(without[2], expected[2])
