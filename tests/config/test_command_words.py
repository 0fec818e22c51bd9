"""How the command line tells a config file from overrides."""

from pathlib import Path

import pytest

from easyfl_ext import ConfigError
from easyfl_ext.cli.arguments import read_config


def test_the_first_word_is_a_file_only_if_it_is_one_or_no_override():
    columns = [f"measure_{place}" for place in range(1000)]
    assert read_config([f"data.features=[{','.join(columns)}]"]) == {"data": {"features": columns}}
    Path("seed=1").write_text("seed: 2")
    assert read_config(["seed=1"]) == {"seed": 2}
    with pytest.raises(ConfigError, match="cannot be read"):
        read_config(["x" * 5000])
