"""FLARE's driver for TLS over TCP, made to trust one root, say why it fails, retry steadily, and stop when told."""

import asyncio
import logging
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress

from nvflare.fuel.f3.connection import Connection
from nvflare.fuel.f3.drivers import aio_conn
from nvflare.fuel.f3.drivers.aio_context import AioContext
from nvflare.fuel.f3.drivers.aio_tcp_driver import AioTcpDriver
from nvflare.fuel.f3.drivers.connector_info import ConnectorInfo
from nvflare.fuel.f3.drivers.driver_params import DriverParams

logger = logging.getLogger(__name__)
RETRY_SECONDS = 1.0


class _AsDebug(logging.Handler):
    """FLARE calls each lost connection an error. Here those are routine, and the link words what matters."""

    def emit(self, record: logging.LogRecord) -> None:
        logger.debug("FLARE: %s", record.getMessage())


_flare_log = logging.getLogger("nvflare")
_flare_log.addHandler(_AsDebug())
_flare_log.setLevel(logging.INFO)
_flare_log.propagate = False


class Driver(AioTcpDriver):
    """`on_end` hears of each attempt to listen or connect that is over: its error, or None if it was closed."""

    def __init__(self, largest_frame: int, on_end: Callable[[Exception | None], None]) -> None:
        super().__init__()
        # FLARE has no setting for this, and would buffer 2 GB at a peer's word.
        aio_conn.MAX_FRAME_SIZE = largest_frame
        self._on_end = on_end
        # A loop of its own, so that all its tasks can be cancelled.
        self.aio_ctx = AioContext("easyfl_ext")
        threading.Thread(target=self.aio_ctx.run_aio_loop, name="flare", daemon=True).start()

    def listen(self, connector: ConnectorInfo) -> None:
        self._attempt(super().listen, connector)

    def connect(self, connector: ConnectorInfo) -> None:
        while not connector.stopped.is_set():
            self._attempt(super().connect, connector)
            connector.stopped.wait(RETRY_SECONDS)

    def close_connection(self, conn: Connection) -> None:
        # FLARE only stops reading from a connection whose frame it refuses.
        conn.writer.close()
        super().close_connection(conn)

    def shutdown(self) -> None:
        async def close() -> None:
            AioTcpDriver.shutdown(self)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self.aio_ctx.run_coro(close())

    def release(self) -> None:
        """Call this once the communicator has stopped."""
        self.aio_ctx.stop_aio_loop()

    async def _tcp_connect(self, host: str, port: int) -> None:
        """FLARE's own would trust the machine's authorities too. Where it listens, it trusts the kit's root alone."""
        files = self.connector.params
        self.ssl_context = context = ssl.create_default_context(cafile=files[DriverParams.CA_CERT.value])
        context.load_cert_chain(files[DriverParams.CLIENT_CERT.value], files[DriverParams.CLIENT_KEY.value])
        # A certificate names a party and not a host, and each message is checked against that name.
        context.check_hostname = False
        await self._create_connection(*await asyncio.open_connection(host, port, ssl=context))

    def _attempt(self, start: Callable[[ConnectorInfo], None], connector: ConnectorInfo) -> None:
        failure = None
        try:
            with suppress(CancelledError):
                start(connector)
        except Exception as error:
            failure = error
        if not connector.stopped.is_set():
            self._on_end(failure)
