"""The one place where the encoding of a user's text is guessed."""

import logging
import re
from pathlib import Path

import chardet

logger = logging.getLogger(__name__)

_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_WINDOWS = (*(f"cp{page}" for page in range(1250, 1259)), "cp874", "cp932", "gb18030", "cp949", "cp950")


def guess_encoding(sample: bytes, place: object, fix: str, code_page: str = "") -> str:
    """The encoding of `sample`. Where that is in doubt, a warning shows how `place` then reads, and offers `fix`.

    A caller that knows which `code_page` the text has, unless it is Unicode, leaves nothing in doubt.
    """
    choices = (*_CERTAIN, *_UNMARKED, *_WINDOWS)
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=choices, compat_names=False)
    encoding = found["encoding"] or "ascii"
    if code_page and not encoding.startswith("utf"):
        return code_page
    if encoding not in _CERTAIN:
        word = re.search(r"\w{0,20}[^\x00-\x7f]{1,20}\w{0,20}", sample.decode(encoding, "replace"))
        example = f", as in {word[0]!r}" if word else ""
        logger.warning("%s is read in the encoding %s%s. That is a guess: if wrong, %s.", place, encoding, example, fix)
    return "utf-8" if encoding == "ascii" else encoding


def logged_encoding(log: Path) -> str:
    """The first guess that a run's log tells of, in the words of any release."""
    text = log.read_text("utf-8", "replace") if log.is_file() else ""
    found = re.search(r" is (?:not UTF-8 and is read as|read in the encoding) ([\w-]+)", text)
    return found[1] if found else ""
