"""How the command line tells a config file from overrides."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from easyfl_ext import ConfigError
from easyfl_ext.cli.arguments import read_config
from easyfl_ext.cli.parser import is_the_command
from tests.support import REPOSITORY


def test_the_first_word_is_a_file_only_if_it_is_one_or_no_override():
    columns = [f"measure_{place}" for place in range(1000)]
    assert read_config([f"data.features=[{','.join(columns)}]"]) == {"data": {"features": columns}}
    Path("seed=1").write_text("seed: 2")
    assert read_config(["seed=1"]) == {"seed": 2}
    with pytest.raises(ConfigError, match="cannot be read"):
        read_config(["x" * 5000])


@pytest.mark.parametrize(("words", "status"), [("--help", 0), ("deploy site --help", 0), ("run --rounds", 2)])
def test_help_and_usage_errors_come_without_torch(words, status, tmp_path):
    script = tmp_path / "easyfl-ext"
    script.write_text("import sys\nfrom easyfl_ext.cli import main\nsys.exit(main())")
    for program in ([script], ["-m", "easyfl_ext"]):
        command = [sys.executable, "-X", "importtime", *program, *words.split()]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(REPOSITORY)})
        imported = re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE)
        assert done.returncode == status and "usage: easyfl-ext" in done.stdout + done.stderr
        assert "argparse" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("started", "words"),
    [
        ("python -m loky.backend.popen_loky_posix --pipe 7", "bin/easyfl-ext"),
        ("python mine.py", "easyfl-ext --mine"),
        ("python mine.py easyfl-ext", "mine.py"),
        ("python -m mine easyfl_ext", "-m easyfl_ext"),
        ("", ""),
    ],
)
def test_the_words_of_a_worker_or_of_another_program_are_not_parsed_on_import(started, words, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", started.split())
    monkeypatch.setattr(sys, "argv", words.split())
    assert not is_the_command()
