"""A site's end of the link."""

import logging
import ssl
import threading
from collections.abc import Mapping
from typing import Protocol

from nvflare.fuel.f3.drivers.connector_info import Mode
from nvflare.fuel.f3.endpoint import Endpoint, EndpointMonitor

from easyfl_ext.deploy.flare.wire import End, Incoming, Line
from easyfl_ext.deploy.kits import SERVER, Address, Kit, read_settings
from easyfl_ext.errors import ConfigError

logger = logging.getLogger(__name__)
GREETING_SECONDS, KEEP_ALIVE_SECONDS, FAREWELL_SECONDS = 0.2, 10.0, 10.0


class Answerer(Protocol):
    """What the link needs of a `Site`."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def largest_request(self) -> int: ...

    def handle(self, request: bytes) -> bytes: ...


class SiteEnd(End, EndpointMonitor):
    """It opens no port, and connects to the server again for as long as it takes."""

    def __init__(self, kit: Kit, site: Answerer) -> None:
        address = read_settings(Address, kit.settings)
        self._site, self._place = site, f"{address.host}:{address.port}"
        self._request: tuple[int, bytes] | None = None
        self._was_heard, self._trouble, self._is_doubled = False, "", False
        self._nudge = threading.Event()
        super().__init__(kit, [SERVER], Mode.ACTIVE, address.host, address.port)
        self._communicator.register_monitor(self)

    def __enter__(self) -> "SiteEnd":
        threading.Thread(target=self._greet, name="greeter", daemon=True).start()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._nudge.set()

    def answer_until_finished(self) -> None:
        """The site works in the calling thread, on the newest request. The server has given up any before that."""
        answered, answer = -1, b""
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._request or self._is_closed or self._is_doubled)
                if self._is_doubled:
                    raise ConfigError(
                        f"Another process with this site's kit is connected to {self._place}, and the server keeps to "
                        "it. Stop that one first. If it is not yours, the kit is stolen: tell whoever runs the server."
                    )
                if self._request is None:
                    return
                (number, request), self._request = self._request, None
            if number != answered:
                answered, answer = number, self._site.handle(request)
            del request
            with self.changed:
                self.send(self.lines[SERVER], number, answer)
                if self._site.is_finished:
                    self.changed.wait_for(lambda: self.lines[SERVER].is_idle, FAREWELL_SECONDS)
                    return

    def state_change(self, endpoint: Endpoint) -> None:
        self._nudge.set()

    def on_end(self, error: Exception | None) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            trouble = (
                f"Refused the certificate of the server at {self._place}: {error.verify_message}. "
                "Both kits must come from one federation and be in date, and both clocks must be right."
            )
        elif self._was_heard:
            trouble = "The connection to the server is lost."
        elif error is None or isinstance(error, ssl.SSLError | ConnectionResetError):
            trouble = (
                f"{self._place} did not let this site in. It must be the server of this kit's federation and list this "
                f"site, and the kit's certificate must be intact and in date{f' ({error!r})' if error else ''}."
            )
        else:
            trouble = f"The server at {self._place} cannot be reached: {error}."
        if trouble != self._trouble:
            is_routine = self._was_heard or isinstance(error, ConnectionRefusedError)
            logger.log(logging.INFO if is_routine else logging.WARNING, "%s The site keeps trying.", trouble)
        self._was_heard, self._trouble = False, trouble

    def admits(self, peer: str, headers: Mapping[str, object]) -> bool:
        if headers.get("stop") == self.process:
            self._is_doubled = True
            self.changed.notify_all()
        return headers.get("kind") != "doubled"

    def on_line(self, line: Line) -> None:
        logger.info("Connected to the server at %s.", self._place)
        self._was_heard, self._trouble = True, ""

    def on_offer(self, line: Line, number: int, size: int) -> bool:
        if size > (largest := self._site.largest_request):
            if number > line.incoming.number:
                logger.warning("Refused a request: it has %d bytes, and at most %d fit.", size, largest)
            line.incoming = Incoming(number)
            self.post(SERVER, {"kind": "refused", "number": number})
        return size <= largest

    def on_message(self, line: Line, number: int, content: bytes) -> None:
        self._request = number, content

    def _greet(self) -> None:
        """The server speaks only once it is greeted, since FLARE drops what overtakes its handshake.

        Later greetings keep firewalls from forgetting the connection, and find out a server whose machine restarted.
        """
        while not self._is_closed:
            self.post(SERVER, {"kind": "here"})
            self._nudge.wait(KEEP_ALIVE_SECONDS if self._was_heard and self.lines[SERVER].is_open else GREETING_SECONDS)
            self._nudge.clear()
