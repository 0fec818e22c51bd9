"""A link to sites in this process, which can lose, repeat and change what it carries."""

from dataclasses import dataclass
from pathlib import Path

from easyfl_ext import messages
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.deploy.kits import Plan, make_kits
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.protocol import ServerRequest, SiteAnswer, pack, unpack
from easyfl_ext.deploy.server import serve
from easyfl_ext.deploy.site import Site
from tests.support import BASE

SIZES = {"a": 7, "b": 12, "c": 20}
#: These tests' clients and batches are tiny. test_gate.py has sites with the usual limit.
OPEN = {"site.min_count": 1, "site.shares_updates": True}
UNMASKED = {"server.secure_aggregation": False}
#: A simulation that has these does what a deployed run does.
AS_DEPLOYED = {**BASE, "execution.batched": False, "test_mode": "test_in_client"}


@dataclass
class Call:
    """One request to one site."""

    site: str
    payload: bytes

    @property
    def request(self):
        return unpack(ServerRequest, self.payload)[0]

    @property
    def instruction(self):
        message = unpack(ServerRequest, self.payload)[1]
        return messages.decode(bytes(message)) if message else None

    def trains(self, site, round_id=None):
        if self.site != site or self.request.step != "turn" or self.instruction.action != "train":
            return False
        return round_id in (None, self.instruction.round_id)


class InProcess:
    """`carry(call, handle)` stands between the server and a site. It gives the answer, or None for none.

    Each site's config is laid over `usual`.
    """

    def __init__(self, configs, carry=None, folder="sites", usual=OPEN):
        self._usual = usual
        self.sites, self._configs, self._folder = list(configs), configs, Path(folder)
        self.carry, self.wire, self.running = carry or (lambda call, handle: handle(call.payload)), [], {}
        self.kits = make_kits(Plan("127.0.0.1", sites=self.sites), Path(f"{folder}-kits"))
        for name in configs:
            self.restart(name)

    def restart(self, name, conf=None):
        conf = read_layers(self._usual, conf or self._configs[name])
        self.running[name] = Site(name, conf, self._folder / name, identity=self.kits[name].identity)

    def ask(self, requests, timeout, largest):
        answers = {}
        for name, request in requests.items():
            answer = self.carry(Call(name, request), lambda payload, name=name: self.running[name].handle(payload))
            self.wire.append((Call(name, request), answer))
            if answer is not None and len(answer) <= largest:
                answers[name] = answer
        return answers

    def replies(self, action):
        calls = [(call, answer) for call, answer in self.wire if answer and call.request.step == "turn"]
        found = [unpack(SiteAnswer, answer)[1] for call, answer in calls if call.instruction.action == action]
        return [messages.decode(bytes(message)) for message in found if message]


def deployed(settings=None, carry=None, folder="server"):
    """The result, and the link, of a run whose sites each play a client of the config's data."""
    conf = {**BASE, **(settings or {})}
    link = InProcess(local_sites(conf), carry, f"{folder}-sites")
    return serve(conf, link, Path(folder)), link


def with_reply(payload, change):
    """An answer whose reply `change` has been at."""
    answer, message = unpack(SiteAnswer, payload)
    change(reply := messages.decode(bytes(message)))
    return pack(answer, messages.encode(reply))


class Killed(BaseException):
    pass


def serve_until_finished(conf, link):
    """The same command again after each kill. Also gives their number."""
    for kills in range(200):
        try:
            return serve(conf, link, Path("server")), kills
        except Killed:
            continue
    raise AssertionError("The run does not get on.")


def with_request(call, change):
    """A request that `change` has been at. It gets the header, and the instruction's fields."""
    request, instruction = call.request, call.instruction
    change(request, instruction and vars(instruction))
    return pack(request, messages.encode(instruction) if instruction else b"")


def answer_of(payload):
    return unpack(SiteAnswer, payload)[0]
