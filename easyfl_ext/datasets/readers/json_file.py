"""Reading a JSON file that a person may have edited."""

import json
from pathlib import Path
from typing import Any

from easyfl_ext.errors import DataError


def read_json(path: Path) -> Any:
    """The file's value. It may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Mend it, or get a whole copy."
        ) from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not JSON in UTF-8. Save it as that.") from None
