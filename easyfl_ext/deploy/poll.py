"""One question of the server's to some sites."""

import logging
import time
from collections.abc import Callable, Mapping

from easyfl_ext.deploy.link import Link
from easyfl_ext.deploy.protocol import MB, SiteAnswer, printable, unpack
from easyfl_ext.messages import MessageError
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: The least seconds between two requests to a site that does not answer, and the most to one that waits for approval.
PAUSE, LONGEST_PAUSE = 1.0, 5.0
Reader = Callable[[str, SiteAnswer, memoryview], object]


class Poll:
    """Each site ends up in `answers`, in `faults` or in `missing`. `activity` says what they are asked to do."""

    def __init__(self, link: Link, requests: Mapping[str, bytes], largest: int, activity: str) -> None:
        self._link, self._requests, self._largest, self._activity = link, requests, largest, activity
        self.answers: Tree = {}
        #: By site, a sentence on why its answer is of no use. Those in `failed` met an error of their own.
        self.faults: dict[str, str] = {}
        self.failed: list[str] = []
        #: The sites that will not take part in this run, and the missing ones whose people have yet to approve it.
        self.declined: list[str] = []
        self._reviewing: list[str] = []
        self.missing = list(requests)

    def run(self, read: Reader, timeout: float | None, more: Callable[[], int]) -> None:
        """Ask, and ask the missing sites again for as long as they could bring the `more()` answers that are needed."""
        self._link.activity, pause = self._activity, PAUSE / 16
        while self.missing:
            started, self._reviewing = time.monotonic(), []
            found = self._link.ask({site: self._requests[site] for site in self.missing}, timeout, self._largest)
            for site in list(self.missing):
                if site in found or timeout is None:
                    self._take(site, found.pop(site, None), read)
            if not self.missing or more() > len(self.missing) or (more() <= 0 and timeout is not None):
                return
            if not self._reviewing:
                logger.warning(
                    "Too few sites have answered (server.min_sites). Waiting for %s.", ", ".join(self.missing)
                )
                time.sleep(max(0.0, min(PAUSE, timeout or 0.0) - (time.monotonic() - started)))
                continue
            if self._activity and (activity := f"approval by {', '.join(self._reviewing)}") != self._link.activity:
                logger.info("Waiting for %s.", activity)
                self._link.activity = activity
            time.sleep(pause := min(2 * pause, LONGEST_PAUSE))

    def refuse(self, site: str, reason: object) -> None:
        self.answers.pop(site, None)
        self.faults[site] = f"The answer of site '{site}' is refused: {reason}."

    def why_not(self, site: str) -> str:
        if site in self._reviewing:
            return f"Site '{site}' has yet to approve the study."
        limit = f"{self._largest / MB:.0f} MB"
        return self.faults.get(site, f"Site '{site}' gave no answer within server.turn_timeout, or one above {limit}.")

    def _take(self, site: str, payload: bytes | None, read: Reader) -> None:
        try:
            if payload is None or len(payload) > self._largest:
                raise MessageError(f"it has more than {self._largest / MB:.0f} MB (server.reply_limit_mb)")
            answer, message = unpack(SiteAnswer, payload)
            if answer.status == "waiting":
                self._reviewing.append(site)
                return
            if answer.status == "done":
                self.answers[site] = read(site, answer, message)
            else:
                verb = {"refused": "refuses the request", "declined": "declines", "failed": "failed"}[answer.status]
                self.faults[site] = f"Site '{site}' {verb}: {printable(answer.reason).rstrip('.')}."
                self.failed += [site] * (answer.status == "failed")
                self.declined += [site] * (answer.status == "declined")
        except MessageError as error:
            self.refuse(site, error)
        self.missing.remove(site)
