"""The server's end of the link."""

import itertools
import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping

from nvflare.fuel.f3.drivers.connector_info import Mode

from easyfl_ext.deploy.flare.kits import Kit, Plan, read_settings
from easyfl_ext.deploy.flare.wire import End, Line
from easyfl_ext.errors import ConfigError

logger = logging.getLogger(__name__)
LOOK_SECONDS, FIRST_REMINDER_SECONDS, REMINDER_SECONDS = 0.5, 5.0, 300.0


class ServerEnd(End):
    """A `Link`. It listens, and sends a request again whenever its site comes back without having answered."""

    def __init__(self, kit: Kit) -> None:
        self._kit, self._plan = kit, read_settings(Plan, kit.settings)
        self.sites = self._plan.sites
        #: Called while `ask` waits. It may raise.
        self.while_waiting: Callable[[], None] = lambda: None
        # From a random start, so that an answer meant for an earlier server's request fits none of this one's.
        self._numbers = itertools.count(secrets.randbits(62))
        self._number, self._largest = -1, 0
        self._unanswered: dict[str, bytes] = {}
        self._answers: dict[str, bytes] = {}
        self._failure: Exception | None = None
        super().__init__(kit, self.sites, Mode.PASSIVE, self._plan.interface, self._plan.port)

    def __enter__(self) -> "ServerEnd":
        super().__enter__()
        with self.changed:
            while self._driver.server is None and self._failure is None:
                self.changed.wait(0.01)
        if self._failure is not None:
            self.__exit__()
            raise ConfigError(
                f"The server cannot listen on port {self._plan.port} of {self._plan.interface or 'this machine'}: "
                f"{self._failure}. Free the port, or check {self._kit.settings} and the certificates beside it."
            )
        return self

    @property
    def port(self) -> int:
        return int(self._driver.server.sockets[0].getsockname()[1])

    def ask(self, requests: Mapping[str, bytes], timeout: float | None, largest: int) -> dict[str, bytes]:
        started = time.monotonic()
        deadline, reminder = math.inf if timeout is None else started + timeout, started + FIRST_REMINDER_SECONDS
        answers: dict[str, bytes] = {}
        with self.changed:
            self._number, self._largest = next(self._numbers), largest
            self._unanswered, self._answers = dict(requests), answers
            try:
                for site in requests.keys() & self.lines.keys():
                    self._request(self.lines[site])
                while self._unanswered and (now := time.monotonic()) < deadline:
                    self.while_waiting()
                    absent = [site for site in self._unanswered if not self._is_connected(site)]
                    if absent and now > reminder:
                        logger.info("Waiting for %s to connect.", ", ".join(absent))
                        reminder = now + REMINDER_SECONDS
                    self.changed.wait(min(LOOK_SECONDS, deadline - now))
            finally:
                self._unanswered, self._answers = {}, {}
        return {site: answers[site] for site in requests if site in answers}

    def on_end(self, error: Exception | None) -> None:
        self._failure = error

    def on_line(self, line: Line) -> None:
        logger.info("Site %s has connected.", line.peer)
        self.post(line.peer, {"kind": "here"})
        self._request(line)

    def on_offer(self, line: Line, number: int, size: int) -> bool:
        if number != self._number or line.peer not in self._unanswered:
            return False
        if size > self._largest:
            logger.warning(
                "Refused the answer of site %s: it has %d bytes, and at most %d fit.", line.peer, size, self._largest
            )
            del self._unanswered[line.peer]
        return size <= self._largest

    def on_message(self, line: Line, number: int, content: bytes) -> None:
        self._answers[line.peer] = content
        del self._unanswered[line.peer]

    def on_refusal(self, line: Line, number: int) -> None:
        if number == self._number and (request := self._unanswered.pop(line.peer, None)) is not None:
            logger.warning("Site %s refused a request of %d bytes as too large.", line.peer, len(request))

    def _request(self, line: Line) -> None:
        if line.is_open and line.peer in self._unanswered:
            self.send(line, self._number, self._unanswered[line.peer])

    def _is_connected(self, site: str) -> bool:
        return site in self.lines and self.lines[site].is_open
