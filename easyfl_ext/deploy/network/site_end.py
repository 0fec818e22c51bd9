"""A site's end of the link."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol
from urllib.parse import quote

import grpc

from easyfl_ext.deploy.kits import SERVER, Address, Kit, read_settings
from easyfl_ext.deploy.network import wire
from easyfl_ext.deploy.protocol import printable
from easyfl_ext.deploy.status import Status, keep_status
from easyfl_ext.errors import ConfigError
from easyfl_ext.messages import MessageError

logger = logging.getLogger(__name__)
RETRY_SECONDS = 0.2
_OPTIONS = {
    # A certificate names a party and not a host, so that the server can move.
    "grpc.ssl_target_name_override": SERVER,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    # gRPC would keep a copy of what it has sent, and wait up to two minutes between attempts to connect.
    "grpc.enable_retries": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
}
#: gRPC has one code for all that keeps it from connecting. Its words for a peer that was reached, and hung up:
_TURNED_AWAY = ("SSL", "Socket closed", "reset by peer", "Broken pipe", "handshaker")


class Answerer(Protocol):
    """What the link needs of a `Site`."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def largest_request(self) -> int: ...

    def handle(self, request: bytes) -> bytes: ...


class SiteEnd:
    """It opens no port. Within a `with` block, it connects to the server again for as long as it takes."""

    def __init__(self, kit: Kit, site: Answerer) -> None:
        address = read_settings(Address, kit.settings)
        self._kit, self._site, self._place = kit, site, wire.host_and_port(address.host, address.port)
        #: Tells apart two processes that hold one kit.
        self._metadata = [("process", secrets.token_hex(8))]
        self._status = Status(trouble=f"Connecting to the server at {self._place}.")
        self._changed, self._is_closed, self._is_doubled = threading.Condition(), False, False
        #: The number of the last request and its answer, until the server has that.
        self._undelivered: tuple[int, bytes] | None = None

    def __enter__(self) -> "SiteEnd":
        kit = self._kit
        credentials = grpc.ssl_channel_credentials(*(own.read_bytes() for own in (kit.root, kit.key, kit.certificate)))
        target, options = f"dns:///{quote(self._place, safe='[]:')}", [*(wire.OPTIONS | _OPTIONS).items()]
        self._channel = grpc.secure_channel(target, credentials, options)
        attendant = threading.Thread(target=self._attend, name="link", daemon=True)
        self._cleanup = ExitStack()
        self._cleanup.enter_context(keep_status(kit, self.status))
        attendant.start()
        self._cleanup.callback(attendant.join)
        self._cleanup.callback(self._channel.close)
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._cleanup.close()

    def status(self) -> Status:
        return self._status

    def answer_until_finished(self) -> None:
        """The site works in the calling thread, until the server has said that the run is over."""
        self._answer_until(lambda: self._site.is_finished)

    def answer_for_ever(self) -> None:
        """The same for one run after another, from servers that come and go."""
        self._answer_until(lambda: False)

    def _answer_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            with self._changed:
                self._changed.wait_for(lambda: not self._status.trouble or self._is_closed or self._is_doubled)
            if self._is_doubled:
                raise ConfigError(
                    f"Another process with this site's kit is connected to {self._place}, and the server keeps to "
                    "it. Stop that one first. If it is not yours, the kit is stolen: tell whoever runs the server."
                )
            if self._is_closed:
                return
            try:
                self._answer_one()
            except (grpc.RpcError, MessageError) as error:
                logger.debug("An exchange was cut short: %s", error)
                self._pause()

    def _answer_one(self) -> None:
        request = self._call(self._channel.unary_stream, "take", b"")
        try:
            number, size = wire.read_header(request)
            if self._undelivered is None or self._undelivered[0] != number:
                self._undelivered = None
                if size > (largest := self._site.largest_request):
                    logger.warning("Refused a request: it has %d bytes, and at most %d fit.", size, largest)
                else:
                    self._undelivered = number, self._site.handle(wire.read_content(request, size))
        finally:
            request.cancel()
        answer = wire.in_pieces(*self._undelivered) if self._undelivered else [wire.HEADER.pack(number, wire.REFUSED)]
        self._call(lambda name: self._channel.stream_unary(name).future, "answer", iter(answer)).result()
        self._undelivered = None

    def _attend(self) -> None:
        """Stay on the server's list of who is there, and keep what it tells."""
        while not self._is_closed and not self._is_doubled:
            try:
                for facts in self._call(self._channel.unary_stream, "attend", b""):
                    if self._status.trouble:
                        logger.info("Connected to the server at %s.", self._place)
                    self._note(Status.decode(facts))
            except grpc.RpcError as error:
                self._is_doubled = error.code() == grpc.StatusCode.ALREADY_EXISTS
                self._lose(error.code(), printable(error.details()))
            except MessageError as error:
                self._lose(grpc.StatusCode.DATA_LOSS, str(error))

    def _lose(self, code: grpc.StatusCode, details: str) -> None:
        level = logging.WARNING
        if "CERTIFICATE_VERIFY_FAILED" in details or "verification" in details:
            trouble = (
                f"Refused the certificate of the server at {self._place}. It must be the server's of this kit's "
                "federation and be in date, and both clocks must be right."
            )
        elif not self._status.trouble:
            level, trouble = logging.INFO, "The connection to the server is lost."
        elif "Connection refused" in details:
            level, trouble = logging.INFO, f"The server at {self._place} cannot be reached: nothing listens there."
        elif code != grpc.StatusCode.UNAVAILABLE or any(sign in details for sign in _TURNED_AWAY):
            trouble = (
                f"{self._place} did not let this site in. It must be the server of this kit's federation and list this "
                "site, and the kit's certificate must be intact and in date."
            )
        else:
            trouble = f"The server at {self._place} cannot be reached: {details}."
        if trouble != self._status.trouble and not self._is_closed and not self._is_doubled:
            logger.log(level, "%s The site keeps trying.", trouble)
            logger.debug("gRPC: %s", details)
        self._note(Status(trouble=trouble))
        self._pause()

    def _note(self, facts: Status) -> None:
        with self._changed:
            self._status = facts
            self._changed.notify_all()

    def _pause(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed, RETRY_SECONDS)

    def _call(self, kind: Callable[[str], Any], name: str, request: bytes | Iterator[bytes]) -> Any:
        """Start a call, unless another thread has closed the channel."""
        with self._changed:
            if self._is_closed:
                raise MessageError("the link is closed")
            return kind(f"/{wire.SERVICE}/{name}")(request, metadata=self._metadata)
