"""What the server's end and a site's end share: numbered messages of any size, between parties that TLS has named.

A message goes in pieces, and only a few are under way at once. So its size is judged before it is held, and a peer that
has stopped reading costs no memory.
"""

import logging
import secrets
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from nvflare.fuel.f3.comm_error import CommError
from nvflare.fuel.f3.communicator import Communicator
from nvflare.fuel.f3.connection import Connection, ConnState
from nvflare.fuel.f3.drivers.connector_info import Mode
from nvflare.fuel.f3.drivers.driver_params import DriverParams
from nvflare.fuel.f3.endpoint import Endpoint
from nvflare.fuel.f3.message import AppIds, Message, MessageReceiver

from easyfl_ext.deploy.flare.driver import Driver
from easyfl_ext.deploy.kits import Kit

logger = logging.getLogger(__name__)
PIECE, WINDOW = 2**20, 16
Self = TypeVar("Self", bound="End")


@dataclass
class Incoming:
    number: int = -1
    size: int = 0
    pieces: dict[int, bytes] = field(default_factory=dict)


@dataclass
class Outgoing:
    number: int = -1
    size: int = 0
    #: What has yet to be sent, so that a message which is through holds no memory.
    rest: memoryview | None = None
    sent: int = 0
    unconfirmed: int = 0


@dataclass
class Line:
    """One connection to a peer. What was under way on an earlier one is forgotten."""

    peer: str
    connection: Connection
    incoming: Incoming = field(default_factory=Incoming)
    outgoing: Outgoing = field(default_factory=Outgoing)

    @property
    def is_open(self) -> bool:
        return bool(self.connection.state == ConnState.CONNECTED)

    @property
    def is_idle(self) -> bool:
        return not self.is_open or self.outgoing.unconfirmed <= 0


def count_pieces(size: int) -> int:
    return max(1, -(-size // PIECE))


class End(MessageReceiver):
    """Connects within a `with` block. FLARE's threads call the `on_` methods, with `changed` held."""

    def __init__(self, kit: Kit, peers: Collection[str], mode: Mode, host: str, port: int) -> None:
        self.changed = threading.Condition()
        self.lines: dict[str, Line] = {}
        #: In every message, to tell apart two processes that hold one kit.
        self.process = secrets.token_hex(8)
        self._peers, self._strangers, self._is_closed = peers, set[str](), False
        self._communicator = Communicator(Endpoint(kit.name, conn_props=kit.credentials()))
        self._communicator.register_message_receiver(AppIds.DEFAULT, self)
        self._driver = Driver(2 * PIECE, self._note_end)
        address = {"scheme": "satcp", "host": host, "port": port, "url": f"satcp://{host}:{port}"}
        self._communicator.add_connector_advanced(self._driver, mode, address, secure=True)

    def __enter__(self: Self) -> Self:
        self._communicator.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()
        self._communicator.stop()
        self._driver.release()

    def on_end(self, error: Exception | None) -> None:
        """An attempt to listen or to connect is over."""

    def admits(self, peer: str, headers: Mapping[str, object]) -> bool:
        """Whether to take up a new connection, on which a message has come."""
        raise NotImplementedError

    def on_line(self, line: Line) -> None:
        """The peer has spoken on a new connection."""

    def on_offer(self, line: Line, number: int, size: int) -> bool:
        """Whether to take a piece of this message."""
        raise NotImplementedError

    def on_message(self, line: Line, number: int, content: bytes) -> None:
        raise NotImplementedError

    def on_refusal(self, line: Line, number: int) -> None:
        """The peer finds a message too large."""

    def send(self, line: Line, number: int, content: bytes) -> None:
        """Start on a message, in place of any that is still under way. Hold `changed`."""
        line.outgoing = Outgoing(number, len(content), memoryview(content))
        self._send_pieces(line)

    def post(self, peer: str, headers: dict[str, object], payload: memoryview | None = None) -> None:
        # What is lost with a connection is sent again on the next.
        with self.changed, suppress(CommError):
            if not self._is_closed:
                message = Message(headers | {"process": self.process}, payload)
                self._communicator.send(Endpoint(peer), AppIds.DEFAULT, message)

    def process_message(self, endpoint: Endpoint, connection: Connection, app_id: int, message: Message) -> None:
        peer = connection.get_conn_properties().get(DriverParams.PEER_CN.value)
        with self.changed:
            if peer != endpoint.name or peer not in self._peers:
                self._turn_away(peer, connection)
                return
            line = self.lines.get(peer)
            if line is None or line.connection is not connection:
                if connection.state != ConnState.CONNECTED or not self.admits(peer, message.headers or {}):
                    return
                line = self.lines[peer] = Line(peer, connection)
                self.on_line(line)
            match message.headers:
                case {"kind": "piece", "number": int(number), "size": int(size), "index": int(index)}:
                    self._take_piece(line, number, size, index, message.payload or b"")
                case {"kind": "taken", "number": line.outgoing.number}:
                    line.outgoing.unconfirmed -= 1
                    self._send_pieces(line)
                case {"kind": "refused", "number": line.outgoing.number}:
                    self.on_refusal(line, line.outgoing.number)
            self.changed.notify_all()

    def _send_pieces(self, line: Line) -> None:
        message = line.outgoing
        while (rest := message.rest) is not None and message.unconfirmed < WINDOW:
            headers = {"kind": "piece", "number": message.number, "size": message.size, "index": message.sent}
            self.post(line.peer, headers, rest[:PIECE])
            message.rest = rest[PIECE:] or None
            message.sent += 1
            message.unconfirmed += 1

    def _take_piece(self, line: Line, number: int, size: int, index: int, piece: bytes) -> None:
        """FLARE hands pieces over in any order."""
        fits = 0 <= index < count_pieces(size) and len(piece) == min(PIECE, size - index * PIECE)
        if not fits or number < line.incoming.number or not self.on_offer(line, number, size):
            return
        if (number, size) != (line.incoming.number, line.incoming.size):
            line.incoming = Incoming(number, size)
        pieces = line.incoming.pieces
        pieces[index] = piece
        self.post(line.peer, {"kind": "taken", "number": number})
        if len(pieces) == count_pieces(size):
            line.incoming = Incoming(number, size)
            self.on_message(line, number, b"".join(pieces[index] for index in range(len(pieces))))

    def _turn_away(self, peer: str, connection: Connection) -> None:
        if peer not in self._strangers:
            self._strangers.add(peer)
            logger.warning("Refused a connection with the certificate of '%s', which has no part here.", peer)
        self._driver.aio_ctx.get_event_loop().call_soon_threadsafe(connection.close)

    def _note_end(self, error: Exception | None) -> None:
        with self.changed:
            self.on_end(error)
            self.changed.notify_all()
