"""The server's end of the link."""

import itertools
import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nvflare.fuel.f3.drivers.connector_info import Mode

from easyfl_ext.deploy.flare.wire import End, Line
from easyfl_ext.deploy.kits import Kit, Plan, read_settings
from easyfl_ext.errors import ConfigError

logger = logging.getLogger(__name__)
LOOK_SECONDS, FIRST_REMINDER_SECONDS, REMINDER_SECONDS = 0.5, 5.0, 300.0
#: How long a site's process has to come back, once another with its kit has pushed it off its connection.
RETURN_SECONDS = 3.0


@dataclass
class Question:
    number: int
    request: bytes
    largest: int
    answer: bytes | None = None
    is_settled: bool = False


@dataclass
class Seat:
    """The one process that speaks for a site, those that wait to take over, each since when, and those that lost."""

    holder: str
    waiting: dict[str, float] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)

    def admits(self, process: str) -> bool:
        """A holder that connects again is alive, and stays. One that does not has been killed."""
        now = time.monotonic()
        if process in self.refused:
            return False
        if process != self.holder and now - self.waiting.setdefault(process, now) < RETURN_SECONDS:
            return False
        self.refused |= {self.holder, *self.waiting} - {process}
        self.holder, self.waiting = process, {}
        return True


class ServerEnd(End):
    """A `Link`. It listens, and sends a request again whenever its site comes back without having answered."""

    def __init__(self, kit: Kit) -> None:
        self._kit, self._plan = kit, read_settings(Plan, kit.settings)
        self.sites, self.activity = self._plan.sites, ""
        #: Called while `ask` waits. It may raise.
        self.while_waiting: Callable[[], None] = lambda: None
        # From a random start, so that an answer meant for an earlier server's request fits none of this one's.
        self._numbers = itertools.count(secrets.randbits(62))
        #: A question that has timed out stays. If it is asked again, a slow site need not start over.
        self._questions: dict[str, Question] = {}
        self._failure: Exception | None = None
        self._seats: dict[str, Seat] = {}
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
        with self.changed:
            for site, request in requests.items():
                earlier = self._questions.get(site)
                if earlier is None or (earlier.request, earlier.largest) != (request, largest):
                    self._questions[site] = Question(next(self._numbers), request, largest)
            while waiting := [site for site in requests if not self._questions[site].is_settled]:
                absent = [site for site in waiting if not self._deliver(site)]
                if (now := time.monotonic()) >= deadline:
                    break
                self.while_waiting()
                if absent and now > reminder:
                    logger.info("Waiting for %s to connect.", ", ".join(absent))
                    reminder = now + REMINDER_SECONDS
                self.changed.wait(min(LOOK_SECONDS, deadline - now))
            answers = {site: self._questions.pop(site).answer for site in requests if site not in waiting}
        return {site: answer for site, answer in answers.items() if answer is not None}

    def on_end(self, error: Exception | None) -> None:
        self._failure = error

    def admits(self, peer: str, headers: Mapping[str, object]) -> bool:
        process = str(headers.get("process"))
        seat = self._seats.setdefault(peer, Seat(process))
        if process in seat.refused:
            logger.warning(
                "Two processes run with the kit of site %s. One goes on, and the other is told to stop.", peer
            )
            self.post(peer, {"kind": "doubled", "stop": process})
        return seat.admits(process)

    def on_line(self, line: Line) -> None:
        logger.info("Site %s has connected.", line.peer)
        self.post(line.peer, {"kind": "here"})

    def on_offer(self, line: Line, number: int, size: int) -> bool:
        if (question := self._open_question(line, number)) and size > question.largest:
            logger.warning(
                "Refused the answer of site %s: it has %d bytes, and at most %d fit.", line.peer, size, question.largest
            )
            question.is_settled = True
        return question is not None and not question.is_settled

    def on_message(self, line: Line, number: int, content: bytes) -> None:
        question = self._questions[line.peer]
        question.answer, question.is_settled = content, True

    def on_refusal(self, line: Line, number: int) -> None:
        if question := self._open_question(line, number):
            logger.warning("Site %s refused a request of %d bytes as too large.", line.peer, len(question.request))
            question.is_settled = True

    def _open_question(self, line: Line, number: int) -> Question | None:
        question = self._questions.get(line.peer)
        return question if question and question.number == number and not question.is_settled else None

    def _deliver(self, site: str) -> bool:
        """Send the site's question, unless its present connection has had it. Returns whether it has a connection."""
        line, question = self.lines.get(site), self._questions[site]
        if line is None or not line.is_open:
            return False
        if line.outgoing.number != question.number:
            self.send(line, question.number, question.request)
        return True
