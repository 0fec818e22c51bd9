"""The link alone, over real TLS on loopback, with both ends in this process."""

import random
import shutil
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

pytest.importorskip("nvflare")

from nvflare.fuel.f3.endpoint import Endpoint
from nvflare.fuel.f3.message import AppIds, Message
from nvflare.fuel.utils import fobs

from easyfl_ext import ConfigError
from easyfl_ext.deploy.flare import driver, server_end, wire
from easyfl_ext.deploy.flare.server_end import ServerEnd
from easyfl_ext.deploy.flare.site_end import SiteEnd
from easyfl_ext.deploy.kits import Kit, Plan, make_kits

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
        return request[::-1]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kits")
    make_kits(PLAN, folder / "ours")
    make_kits(replace(PLAN, sites=["north"]), folder / "theirs")
    return folder


@pytest.fixture
def kits(made, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "RETRY_SECONDS", 0.05)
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
def running(kit, site=None, claiming=None):
    site = site or Mirror()
    end = SiteEnd(kit, site)
    if claiming:
        end._communicator.local_endpoint.name = claiming
    thread = threading.Thread(target=end.answer_until_finished, daemon=True)
    with end:
        thread.start()
        yield end
    site.may_answer.set()
    thread.join()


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
        for size in (0, 1, wire.PIECE, wire.PIECE + 1, (wire.WINDOW + 3) * wire.PIECE - 1):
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


def test_a_frame_beyond_a_piece_ends_its_connection(kits, server):
    with running(kits["north"]) as end:
        until(lambda: "north" in server.lines)
        first = server.lines["north"]
        end.post("server", {"kind": "here"}, memoryview(bytes(3 * wire.PIECE)))
        until(lambda: not first.is_open)
        assert server.ask({"north": b"ab"}, 60, 2) == {"north": b"ba"}


def test_a_late_answer_is_not_taken_for_the_next_one(kits, server):
    site = Mirror()
    site.may_answer.clear()
    with running(kits["north"], site), running(kits["south"]):
        until(lambda: len(server.lines) == 2)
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
        with SiteEnd(kits["north"], second) as end, pytest.raises(ConfigError, match="Another process with this site"):
            end.answer_until_finished()
        assert server.ask({"north": b"cd"}, 60, 2) == {"north": b"dc"}
    assert (first.requests, second.requests) == ([b"ab", b"cd"], [])
    assert "Two processes run with the kit of site north" in caplog.text


def test_a_process_that_has_lost_its_seat_never_gets_it_back(monkeypatch):
    seat = server_end.Seat("first")
    assert not seat.admits("second")
    monkeypatch.setattr(server_end, "RETURN_SECONDS", 0)
    assert [seat.admits(process) for process in ("second", "first", "second", "third")] == [True, False, True, True]


def test_a_cut_connection_repeats_no_work(kits, server):
    site = Mirror()
    site.may_answer.clear()
    with running(kits["north"], site):
        answers = asking(server, {"north": b"ab"})
        until(lambda: site.requests)
        first = server.lines["north"]
        server._driver.aio_ctx.loop.call_soon_threadsafe(first.connection.writer.transport.abort)
        until(lambda: server.lines["north"] is not first)
        site.may_answer.set()
        assert answers() == {"north": b"ba"}
    assert site.requests == [b"ab"]


def test_a_site_outlasts_its_server(kits, tmp_path):
    with ExitStack() as sites:
        for request in (b"first", b"second"):
            with ServerEnd(kits["server"]) as server:
                if request == b"first":
                    make_kits(replace(PLAN, port=server.port), tmp_path / "kits/ours")
                    sites.enter_context(running(kits["north"]))
                assert server.ask({"north": request}, 60, PLENTY) == {"north": request[::-1]}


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
        assert not site.requests and "north" not in server.lines
        with running(kits["north"]):
            assert answers() == {"north": b"ba", "south": b"dc"}


@pytest.mark.parametrize("doubter", ["site", "server"])
def test_an_authority_that_the_machine_trusts_counts_for_nothing(doubter, kits, tmp_path, caplog, monkeypatch):
    theirs = make_kits(replace(PLAN, sites=["north"]), tmp_path / "kits/theirs")
    monkeypatch.setenv("SSL_CERT_FILE", str(shutil.copy(theirs["server"].root, tmp_path / "machine.pem")))
    # The stranger accepts our party, so only ours can object.
    for stranger in theirs.values():
        shutil.copy(kits["north"].root, stranger.root)
    serving, calling = (theirs, kits) if doubter == "site" else (kits, theirs)
    with ServerEnd(serving["server"]) as server:
        calling["north"].settings.write_text(f"host: 127.0.0.1\nport: {server.port}\n")
        with running(calling["north"]):
            until(lambda: server.lines or "The site keeps trying" in caplog.text)
    assert not server.lines
    assert ("Refused the certificate" if doubter == "site" else "did not let this site in") in caplog.text


@pytest.mark.parametrize("claim", ["north", "south.north", "server.north"])
def test_a_site_cannot_pass_as_another(claim, kits, server, caplog):
    site = Mirror()
    with running(kits["south"], site, claiming=claim):
        until(lambda: "did not let this site in" in caplog.text)
        assert server.ask({"north": b"ab"}, MOMENT, PLENTY) == {}
    assert not site.requests and not server.lines


@pytest.mark.parametrize("claim", ["server", "south"])
def test_a_site_cannot_pass_as_the_server(claim, kits, tmp_path):
    impostor, site = kits["server"], Mirror()
    shutil.copytree(kits["south"].certificates, impostor.certificates, dirs_exist_ok=True)
    end = ServerEnd(impostor)
    end._communicator.local_endpoint.name = claim
    with end:
        make_kits(replace(PLAN, port=end.port), tmp_path / "kits/ours")
        with running(kits["north"], site) as victim:
            until(lambda: victim._trouble or end._communicator.find_endpoint("north"))
            # It does not wait to be greeted.
            until(lambda: end.post("north", {"kind": "piece", "number": 1, "size": 0, "index": 0}) or victim._trouble)
    assert not site.requests and not victim.lines


def test_a_site_that_was_taken_off_the_list_is_refused(kits, tmp_path, caplog):
    make_kits(replace(PLAN, sites=["south"]), tmp_path / "kits/ours")
    with ServerEnd(kits["server"]) as server:
        make_kits(replace(PLAN, port=server.port), tmp_path / "kits/ours")
        with running(kits["north"]):
            until(lambda: "did not let this site in" in caplog.text)
    assert "certificate of 'north', which has no part here" in caplog.text and not server.lines


def test_flares_own_jobs_and_objects_find_no_receiver(kits, server, monkeypatch):
    """A job travels between cells, as objects that FOBS rebuilds. Here it is dropped, or stays bytes."""
    job = fobs.dumps({"app": b"open('ran', 'w')"})
    monkeypatch.setattr(fobs, "loads", lambda *_, **__: pytest.fail("an object was rebuilt"))
    headers = {
        "cn__msg_type": "req",
        "cn__channel": "admin",
        "cn__topic": "train.deploy",
        "cn__payload_encoding": "fobs",
    }
    site = Mirror()
    with running(kits["north"], site) as end:
        until(lambda: "north" in server.lines)
        for app in (AppIds.CELL_NET, AppIds.DEFAULT):
            server._communicator.send(Endpoint("north"), app, Message(headers, job))
        assert server.ask({"north": job}, 60, PLENTY) == {"north": job[::-1]}
        assert end._communicator.conn_manager.receivers == {AppIds.DEFAULT: end}
    assert site.requests == [job]


def test_a_silent_caller_holds_nobody_up(kits, server):
    with socket.create_connection(("127.0.0.1", server.port)), running(kits["north"]):
        assert server.ask({"north": b"ab"}, 30, 2) == {"north": b"ba"}


def test_a_site_can_be_stopped_in_a_handshake_that_hangs(kits, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        make_kits(replace(PLAN, port=mute.getsockname()[1]), tmp_path / "kits/ours")
        with running(kits["north"]) as end:
            caller = mute.accept()[0]
        caller.close()
    assert not end._trouble, "it waited for the handshake's timeout"


def test_a_port_in_use_is_named(kits, server):
    with (
        pytest.raises(ConfigError, match=f"cannot listen on port {server.port} of 127.0.0.1"),
        ServerEnd(kits["server"]),
    ):
        pass
