"""The README's and the guides' examples run, and their links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from easyfl_ext.cli import main
from tests.support import REPOSITORY, mostly_slow, needs_fashion_mnist

PAGES = [
    *sorted(REPOSITORY.glob("*.md")),
    *sorted(REPOSITORY.glob("docs/**/*.md")),
    *REPOSITORY.glob("applications/*/README.md"),
]
#: A command is tried for its keys and files, not for its length.
SHORT = ["server.rounds=2", "server.clients_per_round=2", "data.data_amount=0.1", "execution.backend=inline"]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def without_numbers(text):
    """Its lines, less what differs between machines and run lengths: numbers, and the widths of columns."""
    text = re.sub(r"-{2,}", "--", re.sub(r"[-+]?\d[\d.,]*(e-\d+)?", "N", text))
    return [" ".join(line.split()) for line in text.splitlines() if line.strip() not in ("", "...")]


def assert_printed(shown, printed):
    printed = without_numbers(printed)
    assert [line for line in without_numbers(shown) if line not in printed] == []


def examples_with_output(page, language):
    """Each block that the page follows directly with its output, as (code, output)."""
    return re.findall(rf"^```(?:{language})\n([^`]*)```\n\n```text\n([^`]*)```", page.read_text(), re.MULTILINE)


def name_of(page):
    return str(page.relative_to(REPOSITORY))


@pytest.mark.parametrize(
    "page",
    mostly_slow((page for page in PAGES if blocks(page, "python")), quick=[REPOSITORY / "README.md"]),
    ids=name_of,
)
def test_python_examples_run(page, capsys):
    Path("examples.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path("examples.py", run_name="examples")
    assert_printed("".join(shown for _, shown in examples_with_output(page, "python")), capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["privacy", "sgdmf", "sweeps"])
def test_a_guide_shows_what_its_steps_print(name, capsys):
    needs_fashion_mnist()
    page = REPOSITORY / f"docs/guides/{name}.md"
    shutil.copytree(REPOSITORY / "configs", "configs")
    Path("study.yaml").write_text("".join(blocks(page, "yaml")))
    steps = examples_with_output(page, "sh|py")
    assert steps
    for code, shown in steps:
        if code.startswith("easyfl-ext"):
            for line in code.splitlines():
                command, _, flags = line.partition(" --")
                short = "" if " report " in command else " server.rounds=2 execution.backend=inline"
                status = main(shlex.split(command + short + (flags and f" --{flags}"))[1:])
                assert status == (2 if shown.startswith("Error") else 0)
        else:
            exec(code, {})
        printed = capsys.readouterr()
        assert_printed(shown, printed.out + printed.err)


def self_contained_commands():
    """Those that need no file of the user's. The tutorial's own test runs its commands."""
    for page in PAGES:
        for block in blocks(page, "sh|bash|console"):
            for line in block.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                needs_more = re.search(r"data\.root|partition_file|--import|backend=ray|dataset=(mnist|cifar)", line)
                files = [word for word in words if word.endswith(".yaml") and not word.startswith("configs/")]
                if words[:2] == ["easyfl-ext", "run"] and not needs_more and not files:
                    yield " ".join(map(shlex.quote, words[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("command", sorted(set(self_contained_commands())))
def test_commands_run(command):
    needs_fashion_mnist()
    words = [str(REPOSITORY / word) if word.startswith("configs/") else word for word in shlex.split(command)]
    phases = ["mas.merge_rounds=1"] if "mas" in command and "merge_rounds=0" not in command else []
    assert main([*words, *SHORT, *phases]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"`[^`]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_mas_application_compares_three_runs(capsys):
    small = ["data.image_size=8", "data.samples_per_client=8", "server.rounds=2", "client.task_str=dnk"]
    results = runpy.run_path(REPOSITORY / "applications/mas/main.py")["main"](small)
    assert {name: len(result.summary["groups"]) for name, result in results.items()} == {
        "MAS": 2,
        "all-in-one": 1,
        "one-by-one": 3,
    }
    assert f"{results['one-by-one'].metrics['test/loss']:.4f}" in capsys.readouterr().out
