"""What an earlier release has pickled is found under the names that it had then."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest

import easyfl_ext
from easyfl_ext import ConfigError
from easyfl_ext.storage import allowed
from easyfl_ext.storage.pickling import ObjectUnpickler, find_class
from tests.storage import keeping
from tests.storage.test_vetting import vet_pickle

STORED = Path(__file__).parents[1] / "stored_runs"
_LINES = [line.split() for line in (STORED / "names.txt").read_text().splitlines() if not line.startswith("#")]
NAMES = [(f"easyfl_ext.{module}", name) for module, *names in _LINES for name in names]


def reference(module, name):
    """The pickle of a class or a function, by its name."""
    texts = (pickle.SHORT_BINUNICODE + bytes([len(text)]) + text.encode() for text in (module, name))
    return pickle.PROTO + b"\x05" + b"".join(texts) + pickle.STACK_GLOBAL + pickle.STOP


def test_each_name_of_a_release_is_found_and_the_vetting_judges_that_very_object():
    lost = [f"{module}.{name}" for module, name in NAMES if allowed.find(module, name) is None]
    assert NAMES and lost == [], "Add each to easyfl_ext/storage/renamed.py."
    for module, name in NAMES:
        found, judged = ObjectUnpickler(reference(module, name), None).load(), allowed.find(module, name)
        assert getattr(found, "func", found) is judged
        if isinstance(judged, type):
            assert find_class("no token", module, name, b"") is judged


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("easyfl_ext.scope", "TurnScope"),
        ("easyfl_ext.tasks.nested", "entry"),
        ("easyfl_ext.compat.datasets", "load_dict"),
    ],
)
def test_a_move_lets_an_untrusted_folder_name_nothing_more(module, name):
    vet_pickle(reference("easyfl_ext.metrics", "Metrics"))
    with pytest.raises(ConfigError, match=f"needs {module}.{name}"):
        vet_pickle(reference(module, name))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the runs hold bytecode of Python 3.11")
@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.wide
def test_a_run_that_keeps_objects_of_the_package_resumes_as_under_its_release(version):
    keeping.register()
    folder = Path(shutil.copytree(STORED / "objects" / version, "run"))
    bias = easyfl_ext.resume(folder, ["server.rounds=3"]).model.head.bias
    assert bias.tolist() == pytest.approx(json.loads((folder / "expected.json").read_text())["bias"], abs=1e-5)
    manifest = json.loads((folder / "run.json").read_text())
    assert ("code" in manifest) == (version == "v3") and "code_edits" not in manifest
