"""The server's end of the link."""

import itertools
import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import grpc

from easyfl_ext.deploy.kits import Kit, Plan, read_settings
from easyfl_ext.deploy.network import wire
from easyfl_ext.deploy.status import Status, keep_status
from easyfl_ext.errors import ConfigError, first_line
from easyfl_ext.messages import MessageError

logger = logging.getLogger(__name__)
LOOK_SECONDS, FIRST_REMINDER_SECONDS, REMINDER_SECONDS = 0.5, 5.0, 300.0
#: How long a site's process has to show that it lives, when another calls with its kit.
RETURN_SECONDS = 3.0
#: For a site's three calls, those that they replace, and a second process.
THREADS_A_SITE = 8


@dataclass
class Question:
    number: int
    request: bytes
    largest: int
    answer: bytes | None = None
    is_settled: bool = False


@dataclass
class Seat:
    """The one process that speaks for a site."""

    process: str
    is_doubted: bool = False
    is_over: threading.Event = field(default_factory=threading.Event)


class ServerEnd:
    """A `Link`, which listens within a `with` block. gRPC's threads run the sites' calls."""

    def __init__(self, kit: Kit) -> None:
        self._kit, self._plan = kit, read_settings(Plan, kit.settings)
        self.sites, self.port, self.activity = self._plan.sites, self._plan.port, ""
        #: Called while `ask` waits. It may raise.
        self.while_waiting: Callable[[], None] = lambda: None
        # From a random start, so that an answer meant for an earlier server's request fits none of this one's.
        self._numbers = itertools.count(secrets.randbits(62))
        #: A question that has timed out stays. If it is asked again, a slow site need not start over.
        self._questions: dict[str, Question] = {}
        #: The sites that `ask` is waiting for, and the activity that it last saw, with its start.
        self._waiting, self._begun = set[str](), ("", 0.0)
        self._seats: dict[str, Seat] = {}
        self._calls: dict[tuple[str, str], grpc.ServicerContext] = {}
        self._strangers: set[str] = set()
        # One lock guards all of these. A request wakes only its own site's thread.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._asked = {site: threading.Condition(self._lock) for site in self.sites}

    def __enter__(self) -> "ServerEnd":
        kit, interface = self._kit, self._plan.interface
        calls = {"attend": self._attend, "take": self._take, "answer": self._answer}
        handlers = {name: grpc.stream_stream_rpc_method_handler(call) for name, call in calls.items()}
        server = grpc.server(
            ThreadPoolExecutor(THREADS_A_SITE * (len(self.sites) + 1), "link"),
            [grpc.method_handlers_generic_handler(wire.SERVICE, handlers)],
            options=[*wire.OPTIONS.items(), ("grpc.so_reuseport", 0)],
        )
        try:
            # gRPC does not say why a port fails, and is content with any one of a name's addresses.
            family = socket.AF_INET6 if ":" in interface else socket.AF_INET
            socket.create_server((interface, self.port), family=family).close()
            own = [(kit.key.read_bytes(), kit.certificate.read_bytes())]
            credentials = grpc.ssl_server_credentials(own, kit.root.read_bytes(), require_client_auth=True)
            self.port = server.add_secure_port(wire.host_and_port(interface or "::", self.port), credentials)
        except (OSError, RuntimeError) as error:
            raise ConfigError(
                f"The server cannot listen on port {self.port} of {interface or 'this machine'}: {first_line(error)}. "
                f"Free the port, or check {kit.settings} and the certificates beside it."
            ) from None
        self._cleanup = ExitStack()
        self._cleanup.enter_context(keep_status(kit, self.status))
        server.start()
        self._cleanup.callback(lambda: server.stop(None).wait())
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def ask(self, requests: Mapping[str, bytes], timeout: float | None, largest: int) -> dict[str, bytes]:
        started = time.monotonic()
        deadline, reminder = math.inf if timeout is None else started + timeout, started + FIRST_REMINDER_SECONDS
        with self._lock:
            if not self.activity or self.activity != self._begun[0]:
                self._begun = self.activity, time.time()
            for site, request in requests.items():
                earlier = self._questions.get(site)
                if earlier is None or (earlier.request, earlier.largest) != (request, largest):
                    self._questions[site] = Question(next(self._numbers), request, largest)
                self._asked[site].notify_all()
            self._waiting = {site for site in requests if not self._questions[site].is_settled}
            try:
                while self._waiting and (now := time.monotonic()) < deadline:
                    self.while_waiting()
                    if now > reminder and self.activity and (absent := sorted(self._waiting - self._seats.keys())):
                        logger.info("Waiting for %s to connect.", ", ".join(absent))
                        reminder = now + REMINDER_SECONDS
                    self._changed.wait(min(LOOK_SECONDS, deadline - now))
                answers = {site: self._questions.pop(site).answer for site in requests if site not in self._waiting}
            finally:
                self._waiting = set()
        return {site: answer for site, answer in answers.items() if answer is not None}

    def status(self) -> Status:
        with self._lock:
            return Status(
                connected=[site for site in self.sites if site in self._seats],
                absent=[site for site in self.sites if site not in self._seats],
                activity=self.activity,
                waiting=[site for site in self.sites if site in self._waiting and self.activity],
                since=self._begun[1],
            )

    def _attend(self, _: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        site, process = self._caller(call)
        seat, told = self._seat(site, process, call), None
        if not call.add_callback(seat.is_over.set):
            seat.is_over.set()
        try:
            while not seat.is_over.is_set():
                if (facts := self.status()) != told:
                    yield (told := facts).encode()
                seat.is_over.wait(LOOK_SECONDS)
        finally:
            with self._lock:
                if self._seats.get(site) is seat and not seat.is_doubted:
                    del self._seats[site]

    def _seat(self, site: str, process: str, call: grpc.ServicerContext) -> Seat:
        """A holder's connection can outlast it, as after a power cut. So end its call: if it lives, it calls again."""
        with self._lock:
            if held := self._seats.get(site):
                held.is_doubted = True
                held.is_over.set()
                is_rival = held.process != process
                if is_rival and self._changed.wait_for(lambda: self._seats.get(site) is not held, RETURN_SECONDS):
                    logger.warning(
                        "Two processes run with the kit of site %s. One goes on, and the other is told to stop.", site
                    )
                    call.abort(grpc.StatusCode.ALREADY_EXISTS, "Another process has this kit.")
            if not held or held.process != process:
                logger.info("Site %s has connected.", site)
            seat = self._seats[site] = Seat(process)
            self._changed.notify_all()
            return seat

    def _take(self, _: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        site = self._seated_caller(call, "take")

        def wake() -> None:
            with self._lock:
                self._asked[site].notify_all()

        call.add_callback(wake)
        with self._lock:
            self._asked[site].wait_for(lambda: site in self._waiting or not call.is_active())
            if not call.is_active():
                return
            question = self._questions[site]
        yield from wire.in_pieces(question.number, question.request)

    def _answer(self, stream: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        site, answer = self._seated_caller(call, "answer"), None
        try:
            number, size = wire.read_header(stream)
            question = self._questions.get(site)
            if question is None or question.number != number or question.is_settled:
                return iter([b""])
            if size == wire.REFUSED:
                logger.warning("Site %s refused a request of %d bytes as too large.", site, len(question.request))
            elif size > question.largest:
                logger.warning(
                    "Refused the answer of site %s: it has %d bytes, and at most %d fit.", site, size, question.largest
                )
            else:
                answer = wire.read_content(stream, size)
        except MessageError as error:
            # A connection that is cut ends a stream early too, so the question stays open.
            call.abort(grpc.StatusCode.DATA_LOSS, str(error))
        with self._lock:
            if question is not None and self._questions.get(site) is question:
                question.answer, question.is_settled = answer, True
                self._waiting.discard(site)
                self._changed.notify_all()
        return iter([b""])

    def _caller(self, call: grpc.ServicerContext) -> tuple[str, str]:
        """The site that the certificate names, and the random id of its process."""
        site = b"".join(call.auth_context().get("x509_common_name", [])).decode()
        if site not in self._asked:
            if site not in self._strangers:
                self._strangers.add(site)
                logger.warning("Refused a connection with the certificate of '%s', which has no part here.", site)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, "The server does not list this site.")
        return site, str(dict(call.invocation_metadata()).get("process"))

    def _seated_caller(self, call: grpc.ServicerContext, kind: str) -> str:
        """A call ends the site's earlier one of its kind, so that a site holds few threads and one answer."""
        site, process = self._caller(call)
        with self._lock:
            if (seat := self._seats.get(site)) is None or seat.process != process:
                call.abort(grpc.StatusCode.FAILED_PRECONDITION, "This process does not attend.")
            earlier, self._calls[site, kind] = self._calls.get((site, kind)), call
        if earlier is not None:
            earlier.cancel()
        return site
