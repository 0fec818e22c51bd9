"""The link alone, over real TLS on loopback, with both ends in this process."""

import random
import shutil
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest

pytest.importorskip("cryptography")

import grpc

from easyfl_ext import ConfigError
from easyfl_ext.deploy import status
from easyfl_ext.deploy.kits import Kit, Plan, make_kits
from easyfl_ext.deploy.network import server_end, site_end, wire
from easyfl_ext.deploy.network.server_end import ServerEnd
from easyfl_ext.deploy.network.site_end import SiteEnd
from easyfl_ext.deploy.status import status_text
from tests.deploy.test_kits import make_kits_as_flare_did

pytestmark = pytest.mark.slow

PLAN = Plan("127.0.0.1", 0, sites=["north", "south"])
PLENTY = 2**30
#: How long something that must not happen is given.
MOMENT = 0.5


class Mirror:
    largest_request = PLENTY

    def __init__(self):
        self.requests, self.is_finished = [], False
        self.may_answer = threading.Event()
        self.may_answer.set()

    def handle(self, request):
        self.requests.append(request)
        self.may_answer.wait()
        self.is_finished = request == b"end"
        return request[::-1]


class Relay:
    """Passes a site's TCP on to the server, until it is cut, or goes silent as after a power cut."""

    def __init__(self, kit, server):
        self._listener, self._port, self._ends = socket.create_server(("127.0.0.1", 0)), server.port, []
        self.is_silent = False
        self.kit = Kit(shutil.copytree(kit.path, "relayed"))
        self.kit.settings.write_text(f"host: 127.0.0.1\nport: {self._listener.getsockname()[1]}\n")
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))]
                self._ends += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, target):
        with suppress(OSError):
            while (piece := source.recv(2**16)) and not self.is_silent:
                target.sendall(piece)

    def cut(self):
        ends, self._ends = self._ends, []
        for end in ends:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._listener.close()
        self.cut()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kits")
    make_kits(PLAN, folder / "ours")
    make_kits(replace(PLAN, sites=["north"]), folder / "theirs")
    return folder


@pytest.fixture
def kits(made, tmp_path, monkeypatch):
    monkeypatch.setattr(site_end, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(status, "EVERY_SECONDS", 0.05)
    monkeypatch.setattr(server_end, "RETURN_SECONDS", 0.2)
    shutil.copytree(made, tmp_path / "kits")
    return make_kits(PLAN, tmp_path / "kits/ours")


@pytest.fixture
def server(kits, tmp_path):
    with ServerEnd(kits["server"]) as end:
        make_kits(replace(PLAN, port=end.port), tmp_path / "kits/ours")
        make_kits(replace(PLAN, port=end.port, sites=["north"]), tmp_path / "kits/theirs")
        yield end


@contextmanager
def running(kit, site=None, method=SiteEnd.answer_until_finished):
    site = site or Mirror()
    with SiteEnd(kit, site) as end:
        thread = threading.Thread(target=method, args=[end], daemon=True)
        thread.start()
        yield thread
    site.may_answer.set()
    thread.join()


@contextmanager
def calling(kit, server):
    """A site that attends, and makes its other calls by hand."""
    files = (path.read_bytes() for path in (kit.root, kit.key, kit.certificate))
    options = [("grpc.ssl_target_name_override", "server"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{server.port}", grpc.ssl_channel_credentials(*files), options) as channel:

        def call(name, *pieces, process="mine"):
            return channel.stream_stream(f"/{wire.SERVICE}/{name}")(iter(pieces), metadata=[("process", process)])

        next(attendance := call("attend"))
        yield call
        attendance.cancel()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def asking(server, requests):
    """Starts an `ask`, and returns a function that waits for its answers."""
    answers = {}
    thread = threading.Thread(target=lambda: answers.update(server.ask(requests, 60, PLENTY)), daemon=True)
    thread.start()
    return lambda: thread.join() or answers


def test_messages_of_every_size_arrive_whole_from_the_right_site(kits, server):
    with running(kits["north"]), running(kits["south"]):
        for size in (0, 1, wire.PIECE, wire.PIECE + 1, 19 * wire.PIECE - 1):
            requests = {site: random.Random(site).randbytes(size) for site in PLAN.sites}
            assert server.ask(requests, 60, size) == {site: request[::-1] for site, request in requests.items()}


def test_what_is_too_large_is_refused_at_either_end_and_the_link_goes_on(kits, server, caplog):
    site = Mirror()
    site.largest_request = 10
    with running(kits["north"], site):
        assert server.ask({"north": b"12345"}, None, 4) == {}
        assert server.ask({"north": bytes(11)}, None, PLENTY) == {}
        assert server.ask({"north": b"ab"}, None, 2) == {"north": b"ba"}
    assert site.requests == [b"12345", b"ab"]
    assert "Refused the answer of site north: it has 5 bytes, and at most 4 fit" in caplog.text
    assert "Site north refused a request of 11 bytes" in caplog.text


def test_an_answer_that_is_not_as_it_says_is_not_taken(kits, server):
    answers = asking(server, {"north": b"ab"})
    with calling(kits["north"], server) as call:
        number = wire.read_header(call("take"))[0]
        for size, content in ((2, b"abc"), (2, b"a"), (-5, b""), (wire.PIECE + 1, bytes(wire.PIECE + 1))):
            with pytest.raises(grpc.RpcError):
                list(call("answer", wire.HEADER.pack(number, size), content))
        with pytest.raises(grpc.RpcError, match="does not attend"):
            list(call("answer", *wire.in_pieces(number, b"no"), process="another"))
        list(call("answer", *wire.in_pieces(number, b"ba")))
    assert answers() == {"north": b"ba"}


def test_a_late_answer_is_not_taken_for_the_next_one(kits, server):
    site = Mirror()
    site.may_answer.clear()
    with running(kits["north"], site), running(kits["south"]):
        until(lambda: not server.status().absent)
        assert "north" not in server.ask({"north": b"old", "south": b"ab"}, MOMENT, PLENTY)
        until(lambda: site.requests)
        answers = asking(server, {"north": b"new"})
        site.may_answer.set()
        assert answers() == {"north": b"wen"}


def test_a_slow_site_that_is_asked_the_same_again_need_not_start_over(kits, server):
    site = Mirror()
    site.may_answer.clear()
    with running(kits["north"], site):
        until(lambda: server.ask({"north": b"ab"}, 0.05, 2) or site.requests)
        assert server.ask({"north": b"ab"}, 0.05, 2) == {}
        site.may_answer.set()
        assert server.ask({"north": b"ab"}, 60, 2) == {"north": b"ba"}
    assert site.requests == [b"ab"]


def test_a_site_that_comes_back_gets_the_request_again(kits, server):
    first = Mirror()
    first.may_answer.clear()
    answers = asking(server, {"north": b"ab"})
    with running(kits["north"], first):
        until(lambda: first.requests)
    with running(kits["north"]):
        assert answers() == {"north": b"ba"}


def test_the_server_keeps_to_the_first_of_two_processes_with_one_kit(kits, server, caplog, monkeypatch):
    monkeypatch.setattr(server_end, "RETURN_SECONDS", 60)
    first, second = Mirror(), Mirror()
    with running(kits["north"], first):
        assert server.ask({"north": b"ab"}, 60, 2) == {"north": b"ba"}
        copy = Kit(shutil.copytree(kits["north"].path, "copy", ignore=shutil.ignore_patterns("status.*")))
        with SiteEnd(copy, second) as end, pytest.raises(ConfigError, match="Another process with this site"):
            end.answer_until_finished()
        assert server.ask({"north": b"cd"}, 60, 2) == {"north": b"dc"}
    assert (first.requests, second.requests) == ([b"ab", b"cd"], [])
    assert "Two processes run with the kit of site north" in caplog.text


def test_a_site_is_let_in_while_the_connection_of_its_dead_process_lingers(kits, server):
    with Relay(kits["north"], server) as relay:
        with running(relay.kit):
            assert server.ask({"north": b"ab"}, 60, 2) == {"north": b"ba"}
            relay.is_silent = True
        assert server.status().connected == ["north"]
        with running(kits["north"]):
            assert server.ask({"north": b"cd"}, 60, 2) == {"north": b"dc"}


def test_a_cut_connection_repeats_no_work(kits, server):
    site = Mirror()
    site.may_answer.clear()
    server.activity = "training"
    with Relay(kits["north"], server) as relay, running(relay.kit, site):
        answers = asking(server, {"north": b"ab"})
        until(lambda: site.requests)
        relay.is_silent = True
        site.may_answer.set()
        time.sleep(MOMENT)
        assert server.status().waiting == ["north"]
        relay.is_silent = False
        relay.cut()
        assert answers() == {"north": b"ba"}
    assert site.requests == [b"ab"]


@pytest.mark.parametrize(
    ("method", "requests"),
    [
        (SiteEnd.answer_until_finished, [b"first", b"end"]),
        (SiteEnd.answer_for_ever, [b"end", b"next", b"end"]),
    ],
)
def test_a_site_outlasts_its_server_and_a_service_its_study(method, requests, kits, tmp_path):
    with ExitStack() as sites:
        site = None
        for request in requests:
            with ServerEnd(kits["server"]) as server:
                make_kits(replace(PLAN, port=server.port), tmp_path / "kits/ours")
                site = site or sites.enter_context(running(kits["north"], method=method))
                assert server.ask({"north": request}, 60, PLENTY) == {"north": request[::-1]}
        stays = method is SiteEnd.answer_for_ever
        site.join(MOMENT if stays else 60)
        assert site.is_alive() == stays


def test_every_party_tells_who_is_there_and_what_is_waited_for(kits, tmp_path):
    def told(name):
        return " ".join(status_text(kits[name]).split())

    site = Mirror()
    site.may_answer.clear()
    assert told("north").startswith("No process is running")
    with ExitStack() as sites:
        with ServerEnd(kits["server"]) as server:
            make_kits(replace(PLAN, port=server.port), tmp_path / "kits/ours")
            sites.enter_context(running(kits["north"], site))
            server.activity = "round 3: training\x1b"
            answers = asking(server, {"north": b"ab"})
            facts = "Connected: north Not connected: south Activity: round 3: training Waiting for: north, since 2"
            for name in ("server", "north"):
                until(lambda name=name: told(name).startswith(f"The process of '{name}' is running. {facts}"))
            site.may_answer.set()
            answers()
            until(lambda: told("north").endswith("Waiting for: no answer"))
        until(lambda: "cannot be reached" in told("north"))
    assert (kits["server"].path / "status.json").exists() and told("server").startswith("No process is running")
    with pytest.raises(ConfigError, match="is not a kit"):
        status_text(Kit(tmp_path))


def test_kits_from_flare_work_with_renewed_and_added_ones(tmp_path):
    old = make_kits_as_flare_did(tmp_path / "kits", ["north"])
    old = {name: Kit(shutil.copytree(kit.path, tmp_path / name)) for name, kit in old.items()}
    new = make_kits(PLAN, tmp_path / "kits", renew=True)
    shutil.copy(new["server"].settings, old["server"].settings)
    for serving in (old, new):
        with ServerEnd(serving["server"]) as server:
            for kit in (old["north"], new["south"]):
                kit.settings.write_text(f"host: 127.0.0.1\nport: {server.port}\n")
            with running(old["north"]), running(new["south"]):
                assert len(server.ask({"north": b"", "south": b""}, 60, 0)) == 2


def test_a_proxy_in_the_environment_is_not_used(kits, server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{mute.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "elsewhere.invalid")
        with running(kits["north"]):
            assert server.ask({"north": b"ab"}, 30, 2) == {"north": b"ba"}


def test_a_renewed_kit_works_with_one_that_is_not(kits, server, tmp_path):
    old = Kit(shutil.copytree(kits["south"].path, tmp_path / "old"))
    make_kits(replace(PLAN, port=server.port), tmp_path / "kits/ours", renew=True)
    assert old.key.read_bytes() != kits["south"].key.read_bytes()
    with running(kits["north"]), running(old):
        assert len(server.ask({"north": b"", "south": b""}, 60, 0)) == 2


@pytest.mark.parametrize(
    ("trusts_our_server", "complaint"), [(False, "Refused the certificate"), (True, "did not let this site in")]
)
def test_another_federations_certificate_is_refused(trusts_our_server, complaint, kits, server, tmp_path, caplog):
    foreign, site = Kit(tmp_path / "kits/theirs/north"), Mirror()
    if trusts_our_server:
        shutil.copy(kits["north"].root, foreign.root)
    with running(foreign, site), running(kits["south"]):
        answers = asking(server, {"north": b"ab", "south": b"cd"})
        until(lambda: complaint in caplog.text)
        assert not site.requests and "north" in server.status().absent
        with running(kits["north"]):
            assert answers() == {"north": b"ba", "south": b"dc"}


@pytest.mark.parametrize("doubter", ["site", "server"])
def test_an_authority_that_the_machine_trusts_counts_for_nothing(doubter, kits, tmp_path, caplog, monkeypatch):
    theirs = make_kits(replace(PLAN, sites=["north"]), tmp_path / "kits/theirs")
    for name in ("SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
        monkeypatch.setenv(name, str(shutil.copy(theirs["server"].root, tmp_path / "machine.pem")))
    # The stranger accepts our party, so only ours can object.
    for stranger in theirs.values():
        shutil.copy(kits["north"].root, stranger.root)
    serving, caller = (theirs, kits) if doubter == "site" else (kits, theirs)
    with ServerEnd(serving["server"]) as server:
        caller["north"].settings.write_text(f"host: 127.0.0.1\nport: {server.port}\n")
        with running(caller["north"]):
            until(lambda: server.status().connected or "The site keeps trying" in caplog.text)
            assert not server.status().connected
    assert ("Refused the certificate" if doubter == "site" else "did not let this site in") in caplog.text


def test_a_site_cannot_answer_for_another(kits, server):
    answers = asking(server, {"north": b"ab"})
    with calling(kits["north"], server) as north, calling(kits["south"], server) as south:
        number = wire.read_header(north("take"))[0]
        list(south("answer", *wire.in_pieces(number, b"no")))
        list(north("answer", *wire.in_pieces(number, b"ba")))
    assert answers() == {"north": b"ba"}


def test_a_site_cannot_pass_as_the_server(kits, tmp_path, caplog):
    shutil.copytree(kits["south"].certificates, kits["server"].certificates, dirs_exist_ok=True)
    with ServerEnd(kits["server"]) as impostor:
        make_kits(replace(PLAN, port=impostor.port), tmp_path / "kits/ours")
        with running(kits["north"]):
            until(lambda: "The site keeps trying" in caplog.text)
            assert "Refused the certificate" in caplog.text and not impostor.status().connected


def test_a_site_that_was_taken_off_the_list_is_refused(kits, tmp_path, caplog):
    make_kits(replace(PLAN, sites=["south"]), tmp_path / "kits/ours")
    with ServerEnd(kits["server"]) as server:
        make_kits(replace(PLAN, port=server.port), tmp_path / "kits/ours")
        with running(kits["north"]):
            until(lambda: "did not let this site in" in caplog.text)
    assert "certificate of 'north', which has no part here" in caplog.text


def test_a_silent_caller_holds_nobody_up(kits, server):
    with socket.create_connection(("127.0.0.1", server.port)), running(kits["north"]):
        assert server.ask({"north": b"ab"}, 30, 2) == {"north": b"ba"}


def test_a_site_can_be_stopped_in_a_handshake_that_hangs(kits, tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        make_kits(replace(PLAN, port=mute.getsockname()[1]), tmp_path / "kits/ours")
        with running(kits["north"]):
            caller = mute.accept()[0]
        caller.close()
    assert "keeps trying" not in caplog.text, "it waited for the handshake's timeout"


def test_a_port_in_use_is_named(kits, server):
    with (
        pytest.raises(ConfigError, match=f"cannot listen on port {server.port} of 127.0.0.1"),
        ServerEnd(kits["server"]),
    ):
        pass
