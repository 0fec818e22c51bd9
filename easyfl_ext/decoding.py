"""The one place where the encoding of a user's text is guessed."""

import logging
import re

import chardet

logger = logging.getLogger(__name__)

_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_WINDOWS = (*(f"cp{page}" for page in range(1250, 1259)), "cp874", "cp932", "gb18030", "cp949", "cp950")


def guess_encoding(sample: bytes, place: object, fix: str) -> str:
    """The encoding of `sample`. Where that is in doubt, a warning shows how `place` then reads, and offers `fix`."""
    choices = (*_CERTAIN, *_UNMARKED, *_WINDOWS)
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=choices, compat_names=False)
    encoding = found["encoding"] or "ascii"
    if encoding not in _CERTAIN:
        word = re.search(r"\w{0,20}[^\x00-\x7f]{1,20}\w{0,20}", sample.decode(encoding, "replace"))
        example = f", as in {word[0]!r}" if word else ""
        logger.warning("%s is read in the encoding %s%s. That is a guess: if wrong, %s.", place, encoding, example, fix)
    return "utf-8" if encoding == "ascii" else encoding
