"""A chat run's held-out prompts, with the model's answers before and after training."""

import itertools
import textwrap
from collections.abc import Iterator

from easyfl_ext.errors import StorageError
from easyfl_ext.tools.reports.document import ReportTable
from easyfl_ext.tools.reports.grouping import Study

_WIDTH, _LINES = 100, 3
_PARTS = {"prompt": "prompt", "reference": "held out", "before": "before", "after": "after"}


def answer_tables(study: Study) -> Iterator[ReportTable]:
    """One for each setting, from its first run."""
    for group in study.groups:
        if not group.runs or not (run := group.runs[0]).folder.answers.exists():
            continue
        table = ReportTable(f"Answers: {group.label}", ["client", "", "text"], [], is_quoted=True)
        try:
            for cid, record in run.folder.read_json(run.folder.answers).items():
                table.breaks += [len(table.rows)] * bool(table.rows)
                texts, first = record | {"prompt": record["prompt"][-1]["content"]}, cid
                for key, title in _PARTS.items():
                    lines = textwrap.wrap(" ".join(texts.get(key, "").split()), _WIDTH, max_lines=_LINES)
                    table.rows += map(list, itertools.zip_longest([first], [title], lines, fillvalue=""))
                    first = ""
        except (StorageError, LookupError, TypeError, AttributeError):
            table.findings.append(f"{run.folder.answers} is damaged.")
        table.notes.append(
            f"The likeliest first tokens, in the run of seed {run.seed}. Its answers.json has them whole."
        )
        yield table
