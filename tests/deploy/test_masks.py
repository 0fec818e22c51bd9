"""What a server learns from the bytes that it receives, whatever it sends, and when a site sends its own update."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, FederatedTensorDataset, TrainingError
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.masks import offer_key
from easyfl_ext.deploy.protocol import SiteAnswer, unpack
from easyfl_ext.deploy.server import resume, serve
from easyfl_ext.sums.fixed_point import Vector
from easyfl_ext.sums.holders import Holders
from tests.deploy.in_process import AS_DEPLOYED, SIZES, UNMASKED, InProcess, answer_of, deployed, with_request
from tests.deploy.test_gate import STUDY, hospitals, patients
from tests.sums.test_simulation import SUMS, register_a_task_of_one_client
from tests.support import BASE, assert_identical, assert_same_run, client_data, register_problem, run, seeded_model

BRIEF = {**BASE, "server.rounds": 1, "tracking.sinks": []}
#: A site that has consented to nothing.
WARY = {"site.min_count": 1}
STORED = Path(__file__).parents[1] / "stored_runs" / "sites-3dd29e9"


def wary_sites(names=SIZES, carry=None, folder="sites", **own):
    return InProcess(
        {name: {"site.client": name, "execution.threads": 1, **own} for name in names}, carry, folder, WARY
    )


def masked_calls(link, action="train"):
    """By site, the last request that it has answered with a vector, and that vector."""
    calls = [(call, unpack(SiteAnswer, answer)[1]) for call, answer in link.wire if call.request.step == "turn"]
    return {call.site: (call, words) for call, words in calls if words and call.instruction.action == action}


def added(call, *vectors):
    total = Vector(Holders(call.request.holders).summed)
    for words in vectors:
        total.add_bytes(words)
    return total


def update_in(total, name):
    return total.tensor(next(slot for slot in total.places if slot.path == ("update", name)))


def rebuilt(patients, weight, bias):
    """A unit that one patient alone sets off has changed by a multiple of that patient's row."""
    guesses = (weight / bias[:, None])[bias != 0]
    return int((torch.cdist(patients, guesses, compute_mode="donot_use_mm_for_euclid_dist").min(1).values < 1e-2).sum())


def test_a_sites_bytes_are_uniform_noise_from_which_no_patient_is_rebuilt():
    data = client_data(dict.fromkeys(SIZES, 5))
    easyfl_ext.register_model(seeded_model(lambda: nn.Sequential(nn.Linear(4, 2000), nn.ReLU(), nn.Linear(2000, 3))))
    easyfl_ext.register_dataset(FederatedTensorDataset(data))
    conf = {**BRIEF, "client.batch_size": 5}
    for reply in deployed(conf | UNMASKED)[1].replies("train"):
        assert rebuilt(data[reply.cid]["x"], reply.update["0.weight"], reply.update["0.bias"]) >= 3

    serve(conf, link := wary_sites())
    calls = masked_calls(link)
    for site, (call, words) in calls.items():
        others = [vector for other, (_, vector) in calls.items() if other != site]
        # Alone, or with all but one of the others. The masks are secret, so each place fails once in a billion runs.
        for total in (added(call, words), added(call, words, others[0])):
            places = np.frombuffer(b"".join(total.parts()), np.uint8).reshape(-1, 8).T
            assert min(chisquare(np.bincount(place, minlength=256)).pvalue for place in places) > 1e-9
            assert not rebuilt(data[site]["x"], update_in(total, "0.weight"), update_in(total, "0.bias"))
    clear = {key for _, answer in link.wire[-6:] for key in answer_of(answer).content}
    assert len(calls) == 3 and clear == {"size", "warnings"}


@pytest.fixture
def one_round():
    """Sites that have trained for a round and been tested, and the requests that they have answered."""
    register_problem(sizes=SIZES)
    serve({**BRIEF, "algorithm": "feddyn"}, link := wary_sites(), Path("server"))
    return link, masked_calls(link)


def ask(link, call, change):
    """The site's answer to a changed request, and its vector."""
    return unpack(SiteAnswer, link.running[call.site].handle(with_request(call, change)))


def in_round(number, shift=0.0):
    def change(_, fields):
        fields["round_id"] = number
        fields["weights"]["head.bias"][0] += shift

    return change


def test_sites_that_are_sent_different_models_give_no_sum(one_round):
    link, calls = one_round

    def total(number, shift):
        vectors = [ask(link, call, in_round(number, shift * (site == "c")))[1] for site, (call, _) in calls.items()]
        return added(calls["a"][0], *vectors)

    alike, unlike = total(1, 0.0), total(2, 1e-3)
    assert alike.begins_with_zeros and update_in(alike, "head.weight").abs().max() < 100
    assert not unlike.begins_with_zeros and update_in(unlike, "head.weight").abs().median() > 1e7


def test_a_site_answers_a_round_once_across_a_kill_too(one_round):
    link, calls = one_round
    call, words = calls["a"]
    for _ in range(2):
        assert ask(link, call, in_round(0))[1] == words
        # Nor does it tell, of other weights, which tensors they would change.
        for change in (in_round(0, 1e-3), lambda *both: (in_round(0, 1e-3)(*both), both[0].holders.clear())):
            answer, vector = ask(link, call, change)
            assert "other weights" in answer.reason and not vector and not answer.slots
        link.restart("a")


@pytest.mark.slow
@pytest.mark.parametrize("varies", ["figures", "weights"])
def test_a_turn_that_does_not_repeat_never_gives_a_second_vector(varies):
    class Erratic(BaseClient):
        def post_train(self):
            self.track("seconds", next(draws))
            self.model.head.bias.data += next(draws) * (varies == "weights")

    draws = iter(range(99))
    register_problem(sizes=SIZES)
    easyfl_ext.register_client(Erratic)
    serve(BRIEF, link := wary_sites())
    link.restart("a")
    call, words = masked_calls(link)["a"]
    answer, vector = ask(link, call, lambda *_: None)
    assert vector == words if varies == "figures" else ("another answer" in answer.reason and not vector)


@pytest.mark.slow
def test_a_site_tests_few_models_in_a_round_and_sits_out_no_training(one_round):
    link, calls = one_round
    call = masked_calls(link, "test")["a"][0]
    assert [bool(ask(link, call, in_round(0, shift))[1]) for shift in (1, 2, 3, 4)] == [True, True, True, False]

    def without_a_batch(request, fields):
        in_round(1)(request, fields)
        fields["conf"].update(batch_size=15, drop_last=True)

    assert "no row" in ask(link, calls["a"][0], without_a_batch)[0].reason


@pytest.mark.slow
def test_what_one_site_has_kept_never_joins_a_sum():
    class Early(BaseClient):
        def post_train(self):
            shift = 1e-6 if self.conf.round_id else 5.0 * (self.cid == "c")
            self.model.head.bias.data = self.start + shift

        def pre_train(self):
            self.start = self.model.head.bias.detach().clone()

    initial, _ = register_problem(sizes=SIZES)
    easyfl_ext.register_client(Early)
    result = serve({**BRIEF, "server.rounds": 2}, wary_sites())
    assert (result.model.head.bias - initial.head.bias).abs().max() < 1e-5


@pytest.mark.slow
def test_a_site_that_keeps_its_own_rate_is_in_no_sum_of_tiny_updates():
    register_problem(sizes=SIZES)
    with pytest.raises(ConfigError, match=r"has optimizer\.lr=0\.1"):
        serve({**BRIEF, "client.optimizer.lr": 1e-6}, wary_sites(**{"client.optimizer.lr": 0.1}))
    serve(BRIEF, link := wary_sites(**{"client.optimizer.lr": 0.1, "client.batch_size": 5}))
    answer, vector = ask(link, masked_calls(link)["a"][0], lambda _, own: own["conf"]["optimizer"].update(lr=1e-6))
    assert answer.status == "declined" and not vector


@pytest.mark.slow
def test_a_private_run_without_masks_gets_no_statistics_of_a_table_on_the_servers_word():
    private = {"unit": "sample", "epsilon": 3, "clip_norm": 1, "public_statistics": True}
    link = hospitals({"north": patients()}, own={"north": {"site.shares_updates": False}})
    with pytest.raises(ConfigError, match="means and deviations"):
        serve({**STUDY, "privacy": private}, link)


@pytest.mark.slow
def test_a_server_cannot_take_one_site_back_or_say_that_others_hold_what_they_lack(one_round):
    link, calls = one_round
    tests = masked_calls(link, "test")

    def taken_back(site):
        return lambda request, fields: (in_round(5)(request, fields), site == "c" and setattr(request, "state", ""))

    vectors = [ask(link, call, taken_back(site))[1] for site, (call, _) in tests.items()]
    assert all(vectors) and not added(tests["a"][0], *vectors).begins_with_zeros
    assert not ask(link, calls["a"][0], lambda request, _: request.holders.update({'[["x"],"int64",[]]': "110"}))[1]


@pytest.mark.slow
def test_other_rosters_and_keys_are_refused(one_round):
    link, calls = one_round
    call = next(call for call, _ in link.wire if call.request.step == "keys" and call.site == "a")
    strangers = InProcess({name: {} for name in "abcd"}, folder="strangers")

    def under(names, sign_as):
        """A new run, in which the server puts in a key for b that it has made itself."""
        terms = replace(call.request.terms, run=f"run{len(list(Path().rglob('*.key')))}", sites=list(names))
        keys = {name: offer_key(Path(f"sites/{name}/keys"), name, link.kits[name].identity, terms) for name in "abc"}
        keys["b"] = sign_as(terms, keys["b"])
        terms.keys = {name: keys.get(name, keys["b"]) for name in names}
        return ask(link, calls["a"][0], lambda request, _: vars(request).update(terms=terms, state=""))

    def forged(kit):
        return lambda terms, _: offer_key(Path("forged"), "b", kit.identity, terms)

    assert under("abc", lambda _, key: key)[1]
    attempts = [
        (under("ab", lambda _, key: key), "3 or more"),
        (under("abcd", lambda _, key: key), "knows the federation as a, b, c"),
        (under("abc", forged(link.kits["server"])), "not signed by that site"),
        (under("abc", forged(link.kits["c"])), "not signed by that site"),
        (under("abc", forged(strangers.kits["b"])), "not signed by that site"),
        (under("abc", lambda _, key: replace(key, public="11" * 32)), "not signed by that site"),
        (under("abc", lambda *_: calls["a"][0].request.terms.keys["b"]), "not signed by that site"),
        (ask(link, calls["a"][0], lambda request, _: setattr(request.terms, "is_masked", False)), "shares_updates"),
        (ask(link, calls["a"][0], lambda _, fields: fields.update(wants_weights=True)), "own part"),
        (ask(link, calls["a"][0], lambda _, fields: fields.update(action="test", question="loss")), "own part"),
    ]
    for (answer, vector), reason in attempts:
        assert reason in answer.reason and not vector


@pytest.mark.slow
def test_a_site_whose_kit_lists_no_sites_keeps_to_the_first_roster():
    def old_kits(names, kits):
        link = wary_sites(names)
        for name in names:
            link.running[name]._identity = replace(kits[name].identity, members=())
        return link

    register_problem()
    kits = wary_sites("abcd", folder="all").kits
    serve(BRIEF, old_kits("abcd", kits))
    with pytest.raises(ConfigError, match="knows the federation as a, b, c, d"):
        serve(BRIEF, old_kits("abc", kits))


@pytest.mark.slow
def test_the_decoder_of_a_task_that_one_site_alone_has_stays_there():
    def carry(call, handle):
        link.restart(call.site)
        return handle(call.payload)

    initial = register_a_task_of_one_client()
    result, simulated = serve(BASE, link := wary_sites("pqr", carry)), run({**AS_DEPLOYED, **SUMS})
    assert_same_run(result, simulated, personal=False)
    assert not [slot for slot in added(masked_calls(link)["p"][0]).places if "decoders.c" in slot.text]
    assert_identical(own := easyfl_ext.load_model(link.running["p"].run_dir), simulated.client_model("p"))
    assert not torch.equal(own.decoders["c"].weight, initial.decoders["c"].weight)


@pytest.mark.parametrize(
    ("names", "settings", "cause"),
    [
        ("ab", {}, "A run of 2 clients"),
        ("abc", {"server.aggregation_strategy": "median"}, "server.aggregation_strategy"),
        ("abc", {"server.clients_per_round": 2}, "server.clients_per_round=2"),
        ("abc", {"server.turn_timeout": 60}, "server.turn_timeout"),
        ("abc", {"server.min_sites": 2}, "server.min_sites=2"),
        ("abc", {"test_method": "average", "test_mode": "test_in_client"}, "test_method=average"),
        ("abc", {"algorithm": "fedexp"}, "FedExpServer"),
        ("abc", UNMASKED, "server.secure_aggregation is false"),
        ("ab", {"privacy": {"unit": "sample", "epsilon": 1000, "clip_norm": 1}}, "A run of 2 clients"),
    ],
    ids=str,
)
@pytest.mark.wide
def test_a_run_without_masks_is_declined_before_anything_leaves(names, settings, cause):
    register_problem(sizes=SIZES)
    with pytest.raises(ConfigError, match=rf"set site\.shares_updates=true.* Why the run has no masks: {cause}"):
        serve({**BRIEF, **settings}, link := wary_sites(names))
    assert {(answer_of(answer).status, *answer_of(answer).content) for _, answer in link.wire} == {("declined",)}


@pytest.mark.slow
def test_a_run_that_is_private_by_sample_needs_no_consent_but_tells_no_figure_by_site():
    register_problem(sizes=SIZES)
    private = {"unit": "sample", "epsilon": 3, "clip_norm": 1, "log_raw_figures": True}
    result = serve({**BRIEF, "privacy": private}, link := wary_sites("ab"))
    assert len(link.replies("train")) == 2 and not link.replies("test") and not result.metrics


@pytest.mark.slow
def test_a_deployment_of_format_2_resumes_once_its_sites_consent():
    register_problem(sizes=SIZES)
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    configs = local_sites({**BASE, "algorithm": "feddyn"})
    consenting = InProcess(configs | {"c": configs["c"] | {"site": {"client": "c", "shares_updates": False}}})
    with pytest.raises(ConfigError, match=r"Site 'c' declines.*site\.shares_updates=true"):
        resume("server", consenting)
    found = nn.utils.parameters_to_vector(resume("server", InProcess(configs)).model.parameters())
    assert found.tolist() == pytest.approx(json.loads(Path("expected.json").read_text()), abs=1e-6)


@pytest.mark.slow
def test_a_site_that_fails_stops_a_masked_run_which_then_resumes():
    class Failing(BaseClient):
        is_broken = True

        def post_train(self):
            assert not (Failing.is_broken and (self.cid, self.conf.round_id) == ("b", 1))

    register_problem(sizes=SIZES)
    easyfl_ext.register_client(Failing)
    with pytest.raises(TrainingError, match=r"Site 'b' failed.*needs every site"):
        serve(BASE, link := wary_sites(), Path("server"))
    Failing.is_broken = False
    assert_identical(resume("server", link, ["server.rounds=4"]), run({**AS_DEPLOYED, **SUMS, "server.rounds": 4}))
