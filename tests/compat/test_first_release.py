"""A program written from the first release's docs keeps working."""

import importlib
import re
import runpy
from pathlib import Path

import pytest

import easyfl_ext
from easyfl_ext.easyfl.moved import MOVED

_, *_PARTS = re.split(
    r"^## (\S+)$", Path(__file__).with_name("first_release_examples.md").read_text(encoding="utf-8"), flags=re.MULTILINE
)
EXAMPLES = {
    page: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    for page, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)
}
#: The names that those docs give, in prose or in code, by module.
IMPORT_PATHS = {
    "easyfl_ext": """
        BaseClient BaseServer CPU ConfigError DataBundle DataError DataSpec FederatedTensorDataset
        FederatedTorchDataset Penalty RunResult evaluate init load_config load_model open_run option predict
        register_algorithm register_client register_codec register_dataset register_model register_server
        register_task report reset resume run sweep""",
    "easyfl_ext.algorithms.mas": "GroupedModel LR_POLY MASClient Trainer get_losses group_tasks",
    "easyfl_ext.algorithms.sgdmf": "Recommender",
    "easyfl_ext.client": "BaseClient",
    "easyfl_ext.client.base": "BaseClient",
    "easyfl_ext.datasets": "FederatedTensorDataset FederatedTorchDataset",
    "easyfl_ext.datasets.ratings": "divide_ratings",
    "easyfl_ext.datasets.tables": "Ratings read_ratings read_table",
    "easyfl_ext.distributed.distributed": "CPU",
    "easyfl_ext.server": "BaseServer DATA_SIZE MODEL",
    "easyfl_ext.server.base": "BaseServer DATA_SIZE MODEL",
}


@pytest.mark.parametrize("path", IMPORT_PATHS)
def test_an_import_path_gives_its_names(path):
    reached = easyfl_ext
    for part in path.split(".")[1:]:
        reached = getattr(reached, part)
    assert importlib.import_module(path) is reached
    assert [name for name in IMPORT_PATHS[path].split() if not hasattr(reached, name)] == []


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_module_is_the_same_under_its_old_path(old):
    assert importlib.import_module(f"easyfl_ext.{old}") is importlib.import_module(f"easyfl_ext.{MOVED[old]}")


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run(page):
    assert "easyfl_ext" in EXAMPLES[page]
    Path("examples.py").write_text(EXAMPLES[page], encoding="utf-8")
    runpy.run_path("examples.py", run_name="examples")
