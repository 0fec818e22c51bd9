"""What both ends share. A message is a header and then pieces, so its size is judged before it is held."""

import io
import struct
from collections.abc import Iterator

from easyfl_ext.messages import MessageError

SERVICE = "easyfl_ext.Link"
PIECE = 2**20
#: A request's number, which its answer repeats, and the message's size.
HEADER = struct.Struct("<qq")
#: In place of an answer's size, when the request was too large to take.
REFUSED = -1
OPTIONS = {
    "grpc.max_receive_message_length": PIECE,
    # No compression, by which a small piece could unpack to a huge one.
    "grpc.compression_enabled_algorithms_bitset": 1,
    # Pings keep firewalls from forgetting the connection, and find out a peer whose machine has gone.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def in_pieces(number: int, content: bytes) -> Iterator[bytes]:
    yield HEADER.pack(number, len(content))
    for start in range(0, len(content), PIECE):
        yield content[start : start + PIECE]


def read_header(stream: Iterator[bytes]) -> tuple[int, int]:
    if len(header := next(stream, b"")) != HEADER.size:
        raise MessageError("it does not begin with its number and size")
    return HEADER.unpack(header)


def read_content(stream: Iterator[bytes], size: int) -> bytes:
    # A BytesIO hands over its buffer without a copy.
    content = io.BytesIO()
    for piece in stream:
        if content.tell() + len(piece) > size:
            raise MessageError("it is longer than it says")
        content.write(piece)
    if content.tell() != size:
        raise MessageError("it is shorter than it says")
    return content.getvalue()
