"""Opens a run whose saved model, clients' states and figures all belong to the same round."""

import os

from easyfl_ext.errors import StorageError
from easyfl_ext.storage.run_folder import RunFolder


def finished_run(run_dir: str | os.PathLike[str]) -> RunFolder:
    folder = RunFolder.existing(run_dir)
    if folder.read_summary()["status"] != "finished":
        raise StorageError(f"{folder.path} has not finished. Finish it first: easyfl-ext resume {folder.path}")
    return folder
