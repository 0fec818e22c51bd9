"""What either side will not take from the other, and what cannot run on real sites at all."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ClientError, ConfigError, FederatedTensorDataset, TrainingError, messages
from easyfl_ext.datasets import DataBundle
from easyfl_ext.deploy import server
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.site import Site
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.messages import MessageError, Reply
from easyfl_ext.storage import values
from tests.deploy.in_process import (
    AS_DEPLOYED,
    SIZES,
    UNMASKED,
    InProcess,
    answer_of,
    deployed,
    with_reply,
    with_request,
)
from tests.support import BASE, assert_identical, client_data, register_problem, run, seeded_model

BRIEF = {"server.rounds": 1, "client.batch_size": 32, "tracking.sinks": []}


@pytest.fixture(autouse=True)
def problem():
    register_problem(sizes=SIZES)


def changed(change):
    return lambda answer: with_reply(answer, change)


def with_version(payload, version):
    """The payload as another release would send it. None leaves the version out."""
    end = 8 + struct.unpack_from("<Q", payload)[0]
    header = json.loads(payload[8:end])
    del header["version"]
    text = json.dumps(header | ({"version": version} if version else {})).encode()
    return struct.pack("<Q", len(text)) + text + payload[end:]


BAD_REPLIES = {
    "has more than 32 MB": lambda answer: answer + bytes(33 * 2**20),
    "'head.bias' is float32 (4,) in place of float32 (3,)": changed(
        lambda reply: reply.update.update({"head.bias": torch.zeros(4)})
    ),
    "'head.bias' is int64 (3,)": changed(lambda reply: reply.update.update({"head.bias": torch.arange(3)})),
    "'head.bias' is absent": changed(lambda reply: reply.update.pop("head.bias")),
    "'more' is float32": changed(lambda reply: reply.update.update(more=torch.zeros(1))),
    "negative": changed(lambda reply: setattr(reply, "weight", -1.0)),
    "its size is not of the type int": changed(lambda reply: setattr(reply, "size", "7")),
    "extras hold more than tensors": changed(lambda reply: reply.extras.update(note="text")),
    'extras["count"] is not shaped': changed(lambda reply: reply.extras.update(count=torch.zeros(2))),
    "compression.upload is none": changed(lambda reply: setattr(reply, "code", b"1234")),
    "figures cannot be computed": changed(lambda reply: reply.tracked._sums.update(rmse=(-1.0, 1.0))),
    "NaN or infinity": changed(lambda reply: reply.update["head.bias"].fill_(torch.nan)),
    "not JSON and safetensors": lambda answer: answer[:-3],
    "does not begin with a header": lambda answer: b"\x80\x04K\x01.",
    "Install the same release": lambda answer: with_version(answer, "easyfl_ext 0.0.1"),
}


@pytest.mark.slow
def test_bad_replies_are_refused_and_the_run_goes_on_without_them(caplog):
    class Counting(BaseClient):
        turns, is_sent = 0, True

        def post_train(self):
            self.turns += 1
            self.extras["count"] = self.turns
            self.track(f"turns/{self.cid}", self.turns)
            assert self.is_sent or self.cid != "b" or self.conf.round_id == len(BAD_REPLIES)

    def carry(call, handle):
        answer = handle(call.payload)
        return next(changes, bytes)(answer) if call.trains("b") else answer

    easyfl_ext.register_client(Counting)
    changes, settings = iter(BAD_REPLIES.values()), {"server.rounds": len(BAD_REPLIES) + 1, "server.test_every": 99}
    result, _ = deployed(settings | UNMASKED, carry)
    for reason in BAD_REPLIES:
        assert reason in caplog.text
    assert (result.history[-1]["turns/a"], result.history[-1]["turns/b"]) == (len(BAD_REPLIES) + 1, 1)
    Counting.is_sent = False
    assert_identical(result, run({**AS_DEPLOYED, **settings, "server.on_client_error": "skip"}))


def test_a_message_cannot_unfold_by_naming_one_tensor_many_times():
    tree, tensors = values.split(messages.encode(Reply("a", update={"w": torch.zeros(9)})))
    tree[1]["extras"] = {"dict": [["again", {"tensor": 0}]]}
    with pytest.raises(MessageError):
        messages.decode(values.join(tree, tensors))


def setting(key, value):
    def change(request, _):
        *sections, name = key.split(".")
        tree = request.terms.settings
        for section in sections:
            tree = tree.setdefault(section, {})
        tree[name] = value

    return change


def field(name, value):
    return lambda _, fields: fields.update({name: value(fields[name])})


def fedper_at_one_site(rounds):
    register_problem(sizes={"a": SIZES["a"]})
    return deployed({**BRIEF, "algorithm": "fedper", "server.rounds": rounds, "server.clients_per_round": 1})[1]


def test_a_site_refuses_bad_requests_and_goes_on():
    link = fedper_at_one_site(rounds=1)
    call, site = next(call for call, _ in link.wire if call.trains("a")), link.running["a"]
    forbidden = {
        **{"data.root": "rows", "data.dataset": "table", "model": "hf", "model_args.name": "gpt2", "init_from": "x"},
        **{"tracking.log_dir": "x", "privacy.noise_seed": 1, "site.client": "b", "own.cache_dir": "x"},
        **{"own.weights": "../weights.pt", "client.hook": "os.system", "client.tasks": ["${oc.env:HOME}"]},
    }
    bad = [(setting(key, value), f"it sets {key}.") for key, value in forbidden.items()] + [
        (setting("algorithm", "fedavg"), "algorithm=fedper alone"),
        (setting("seed", 5), "not those that the run began with"),
        (lambda request, _: setattr(request.terms, "name", "../up"), "not that of a folder"),
        (lambda request, _: setattr(request, "state", "../../run.json"), "missing or damaged"),
        (field("conf", lambda conf: conf | {"data": {"root": "/srv"}}), "it sets data.root"),
        (field("weights", lambda own: own | {"head.bias": torch.zeros(4)}), "'head.bias' is float32 (4,)"),
        (field("weights", lambda own: own | {"head.bias": torch.zeros(3).double()}), "'head.bias' is float64"),
        (field("layout", lambda own: replace(own, parameters=own.local, local=())), "stays at the site"),
        (field("round_id", str), "round_id is not of the type int"),
        (field("split", lambda _: "digest"), "no set of samples"),
    ]
    payloads = [(with_request(call, change), reason) for change, reason in bad]
    payloads += [(b"", "header"), (with_version(call.payload, "easyfl_ext 9.0.0"), "same release")]
    payloads += [(call.payload + bytes(site.largest_request), "site.request_limit_mb")]
    for payload, reason in payloads:
        assert answer_of(site.handle(call.payload)).status == "done"
        answer = answer_of(site.handle(payload))
        assert answer.status == "refused" and reason in answer.reason


@pytest.mark.slow
def test_a_path_in_the_servers_config_is_not_sent_and_a_site_has_its_own():
    class Caching(BaseClient):
        def post_train(self):
            self.track(self.conf.own.cache.strip("/"), self.conf.own.rate)

    easyfl_ext.register_client(Caching)
    link = InProcess({name: {"site.client": name, "own.cache": "/here"} for name in SIZES})
    result = server.serve({**BASE, "own.cache": "/there", "own.rate": 2, "server.rounds": 1}, link)
    assert result.history[0]["here"] == 2
    assert not any(b"there" in call.payload for call, _ in link.wire)


def test_a_site_takes_the_keys_of_its_own_classes_and_leaves_those_of_the_servers():
    sent = {"algorithm": "fedavg", "mine": {"rate": 2}, "client": {"local_epochs": 3}}
    assert "mine" not in SitePolicy({}).with_settings(sent)

    class Rated(BaseClient):
        config_keys = ("mine",)

    easyfl_ext.register_client(Rated)
    conf = SitePolicy({}).with_settings(sent)
    assert conf.mine == {"rate": 2} and "local_epochs" not in conf.client


@pytest.mark.slow
def test_a_site_keeps_its_traceback(caplog):
    class Broken(BaseClient):
        def post_train(self):
            if self.cid == "b":
                raise ValueError("patient 4711")

    easyfl_ext.register_client(Broken)
    link = InProcess({name: {"site.client": name} for name in SIZES})
    with pytest.raises(ClientError, match="Site 'b' failed: ClientError in round 0, stage post_train"):
        server.serve(BASE | UNMASKED, link, Path("server"))
    assert "patient 4711" in caplog.text
    assert not any(b"4711" in answer[:400] or b"Traceback" in answer for _, answer in link.wire)
    with pytest.raises(TrainingError, match=r"too few usable replies for server\.min_sites=3"):
        server.resume("server", link, ["server.min_sites=3"])
    assert server.resume("server", link, ["server.min_sites=2"]).summary["status"] == "finished"


@pytest.mark.slow
def test_sites_that_do_not_fit_stop_the_start_unless_enough_are_left():
    easyfl_ext.registry.models.unnamed = None
    conf = {**BASE, "model": "mlp", "model_args.hidden": [6], "server.rounds": 1}
    configs = local_sites(conf)
    link = InProcess(configs | {"b": configs["b"] | {"model_args": {"hidden": [7]}}})
    with pytest.raises(ConfigError, match=r"Site 'b' builds another model.*model_args.hidden' is \[7\]"):
        server.serve(conf, link, Path("server"))
    assert not Path("server").exists()
    assert list(server.serve({**conf, "server.min_sites": 2}, link).history) and not link.running["b"].is_finished

    with pytest.raises(ConfigError, match="calls itself 'a', as another does"):
        server.serve(conf, InProcess(configs | {"b": configs["a"]}))


@pytest.mark.parametrize("version", ["easyfl_ext 0.1.0, protocol 1", None])
def test_a_site_of_another_release_stops_the_start_and_both_versions_are_named(version):
    link = InProcess({"a": {}}, lambda call, handle: with_version(handle(with_version(call.payload, version)), version))
    with pytest.raises(ConfigError, match=r"site 'a' is refused.*Install the same release") as refusal:
        server.serve({**BASE, "server.clients_per_round": 1}, link, Path("server"))
    assert (version or "an unknown version") in str(refusal.value)
    assert easyfl_ext.__version__ in str(refusal.value)
    assert not Path("server").exists()


class Reading(BaseServer):
    def post_train(self):
        self.track("loss", [client.train_loss[-1] for client in self.selected_clients])


class Ranking(BaseServer):
    def selection(self, clients, count):
        return sorted(clients, key=lambda client: client.score)[:count]


class Writing(BaseServer):
    def pre_train(self):
        self._clients[0].rate = 2


class Declaring(Reading):
    needs = frozenset({easyfl_ext.Need.READS_CLIENTS})


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"algorithm": "centralized"}, "arranges all the clients"),
        ({"algorithm": "fedbuff"}, "is asynchronous"),
        ({"clock.speeds": "lognormal"}, "section clock"),
        ({"attack.type": "backdoor"}, "attack.type=backdoor"),
        ({"server.name": "Declaring"}, "reads clients' attributes"),
    ],
    ids=str,
)
def test_what_needs_the_simulator_is_refused_before_any_site_is_asked(settings, name):
    easyfl_ext.register_server(Declaring, name="Declaring")
    with pytest.raises(ConfigError, match=f"{name}.*needs the simulator"):
        server.serve({**BASE, **settings}, link=None)


@pytest.mark.parametrize(("cls", "attribute"), [(Reading, "train_loss"), (Ranking, "score"), (Writing, "rate")])
def test_a_server_that_looks_into_a_client_unannounced_is_refused_there(cls, attribute):
    easyfl_ext.register_server(cls)
    with pytest.raises(ConfigError, match=f"'{attribute}'.*needs the simulator"):
        server.serve({**BASE, **BRIEF, "server.clients_per_round": 1}, InProcess({"a": {"site.client": "a"}}))


def test_a_server_that_only_uses_ids_passes_and_a_sites_config_is_checked_at_once():
    class Listing(BaseServer):
        def selection(self, clients, count):
            self.seen = [client.cid.upper() for client in clients[:count]]
            return sorted(clients, key=lambda client: client.cid)

    easyfl_ext.register_server(Listing)
    server.check(BASE)
    with pytest.raises(ConfigError, match=r"Unknown key site\.clint"):
        Site("a", {"site.clint": "a"}, Path("a"))


def test_a_site_cannot_escape_a_robust_rule_by_naming_a_group():
    def harmful(reply):
        reply.group = "own"
        for change in reply.update.values():
            change.fill_(1000)

    def carry(call, handle):
        return with_reply(handle(call.payload), harmful) if call.trains("b") else handle(call.payload)

    result, _ = deployed({"server.aggregation_strategy": "median", **BRIEF}, carry)
    assert result.model.head.bias.abs().max() < 10


def stray_prototype(reply):
    reply.extras["prototypes"]["9"], reply.extras["holders"]["9"] = torch.zeros(5), torch.tensor(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "action", "change"),
    [
        ("heterofl", "train", lambda reply: setattr(reply, "group", "1.0")),
        ("heterofl", "statistics", lambda reply: reply.extras.clear()),
        ("powerofchoice", "loss", lambda reply: reply.extras.clear()),
        ("fedproto", "train", stray_prototype),
    ],
)
def test_a_reply_that_does_not_fit_the_algorithm_does_not_end_the_run(algorithm, action, change):
    def carry(call, handle):
        asked = call.site == "b" and call.instruction and (call.instruction.question or call.instruction.action)
        return with_reply(handle(call.payload), change) if asked == action else handle(call.payload)

    easyfl_ext.register_model(seeded_model(norm=True))
    settings = {"algorithm": algorithm, "server.rounds": 2, "server.clients_per_round": 2 + (action == "train")}
    result, _ = deployed(settings | UNMASKED, carry)
    assert len(result.history) == 2


def test_a_later_instruction_cannot_declare_a_personal_head_shared():
    def head_for_encoder(_, fields):
        fields["conf"]["fedper"]["local_param"] = ["encoder"]
        fields["layout"] = replace(fields["layout"], parameters=fields["layout"].local)

    link = fedper_at_one_site(rounds=2)
    call = next(call for call, _ in link.wire if call.trains("a", 1))
    assert "stays at the site" in answer_of(link.running["a"].handle(with_request(call, head_for_encoder))).reason


def test_a_site_that_is_left_out_of_the_start_for_its_classes_does_not_train():
    def named_classes(conf):
        classes = ["dog", "cat", "fox"] if conf.data.root.endswith("c") else ["cat", "dog", "fox"]
        return DataBundle(FederatedTensorDataset(client_data(SIZES)), extra={"classes": classes})

    easyfl_ext.register_dataset(named_classes)
    link = InProcess({name: {"site.client": name, "data.root": name, "execution.threads": 1} for name in SIZES})
    server.serve({**BASE, "server.min_sites": 2, **BRIEF}, link)
    assert [reply.cid for reply in link.replies("train")] == ["a", "b"]
