"""The command line, `easyfl-ext`."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from easyfl_ext.cli.parser import parse
from easyfl_ext.errors import EasyFLError, TrainingError


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits 2 for a mistake in the config, the data or the run folder, 1 for a failed run and 130 for Ctrl-C.

    Args:
        arguments: The words of a command, from a program that goes on afterwards. Without them the process is ours.
    """
    # Not at the top, as the package reaches the parser through this module before it imports torch.
    from easyfl_ext.cli import commands, deploy
    from easyfl_ext.cli.arguments import import_file
    from easyfl_ext.coordinator import runs

    if arguments is None:
        # Python's last collections would spend a third of a second on torch's objects.
        atexit.register(gc.freeze)
    options = parse(arguments)
    try:
        files = [*options.early_imports, *options.imports]
        runs.resume_flags[:] = [word for file in files for word in ("--import", str(import_file(Path(file))))]
        return int((commands.COMMANDS | deploy.COMMANDS)[options.command](options) or 0)
    except EasyFLError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python's last flush must not fail too.
        if arguments is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        runs.resume_flags.clear()
