"""How a sweep's runs ended: their summaries, and notes of the failures that a run could not note itself."""

from contextlib import suppress
from pathlib import Path

from easyfl_ext.errors import EasyFLError
from easyfl_ext.privacy.gate import Gate
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.secrets import without_secrets
from easyfl_ext.tools.sweeps.plan import PlannedRun
from easyfl_ext.types import Tree

#: The files, beside the run folders, of runs that failed before they had one.
PATTERN = "failed-*.json"


def shown_summary(folder: RunFolder) -> Tree:
    """A private run of an earlier release has stored all its figures."""
    summary = folder.read_summary()
    return Gate.of(folder.read_config(), summary).summary(summary)


def note_outcome(run: PlannedRun, error: str, was_killed: bool) -> None:
    folder = run.folder
    note = Path(folder.path.parent, PATTERN.replace("*", run.digest))
    gate = Gate.of(run.tree)
    failure = gate.summary({"status": "failed", "error": error.strip().rpartition("\n")[2]})
    # The sweep's result has the failure in any case.
    with suppress(EasyFLError, OSError):
        if not run.is_started:
            if gate.is_closed:
                failure["error"] = "This private run failed before it had a log. Run it alone to see why."
            note.parent.mkdir(parents=True, exist_ok=True)
            folder.write_json(note, without_secrets(failure | {"settings": run.settings, "code": run.code}))
            return
        note.unlink(missing_ok=True)
        if was_killed and not run.is_finished:
            with folder.locked():
                folder.write_json(folder.summary, folder.read_summary() | failure)
