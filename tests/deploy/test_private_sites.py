"""DP-SGD at real sites: their own secret, and their own budget."""

import json
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, TrainingError, messages
from easyfl_ext.deploy.protocol import SiteAnswer, unpack
from easyfl_ext.deploy.server import serve
from easyfl_ext.privacy.dpsgd import TERMS
from tests.deploy.in_process import (
    AS_DEPLOYED,
    SIZES,
    UNMASKED,
    InProcess,
    Killed,
    answer_of,
    deployed,
    serve_until_finished,
    with_request,
)
from tests.support import BASE, assert_identical, differ, register_problem, run

pytestmark = pytest.mark.slow
PRIVATE = {**BASE, "privacy.unit": "sample", "privacy.epsilon": 3, "privacy.clip_norm": 1.0, "checkpoint.every": 0}
PRIVATE["privacy.log_raw_figures"] = True


@pytest.fixture(autouse=True)
def problem():
    register_problem(sizes=SIZES)


def sites(carry=None, **own):
    return InProcess({name: {"site.client": name, "execution.threads": 1, **own} for name in SIZES}, carry)


def charged(site):
    return [len(entry["turns"]) for entry in json.loads(Path(f"sites/{site}/privacy.json").read_text()).values()]


def update_in(payload):
    return torch.cat([own.flatten() for own in messages.decode(bytes(unpack(SiteAnswer, payload)[1])).update.values()])


def test_with_a_noise_seed_at_the_sites_the_run_is_the_simulations():
    settings = {**PRIVATE, "privacy.noise_seed": 1, "server.secure_aggregation": True}
    (result, _), simulated = deployed(settings), run({**AS_DEPLOYED, **settings})
    assert_identical(result, simulated)
    assert result.summary["privacy"]["epsilon"] == simulated.summary["privacy"]["epsilon"]


def test_the_server_has_no_say_in_the_noise_and_gets_no_loss():
    settings, link = {**PRIVATE, "privacy.noise_seed": 1, **UNMASKED}, sites()
    first = serve(settings, link)
    assert differ(first, serve(settings, link))
    assert not any(TERMS in call.instruction.broadcast for call, _ in link.wire if call.instruction)
    assert {tag for reply in link.replies("train") for tag in reply.tracked.sums()} == {"lr"}
    assert "test/loss" in first.metrics and not list(Path("sites").rglob("secret"))


@pytest.mark.parametrize("is_masked", [False, True])
def test_kills_spend_nothing_and_release_nothing_new(is_masked):
    answers = {}

    def carry(call, handle):
        link.restart(call.site)
        answer = handle(call.payload)
        if call.trains("a") and (sent := bytes(unpack(SiteAnswer, answer)[1])):
            seen = answers.setdefault(call.instruction.round_id, [])
            seen.append(sent)
            if len(seen) == 1:
                raise Killed
        return answer

    link = sites(carry, **{"privacy.epsilon": 3})
    result, kills = serve_until_finished(
        {**PRIVATE, "algorithm": "feddyn", "server.secure_aggregation": is_masked}, link
    )
    assert kills == 3 and charged("a") == [3]
    assert [len(set(sent)) for sent in answers.values()] == [1, 1, 1] and min(map(len, answers.values())) > 1
    assert not result.metrics and not any(
        call.instruction.action == "test" for call, _ in link.wire[:-3] if call.instruction
    )


def test_another_instruction_gets_other_noise_and_costs_a_turn():
    def carry(call, handle):
        if not call.trains("a", 0):
            return handle(call.payload)

        def with_terms(_, fields):
            fields["conf"]["privacy"]["clip_norm"] = 1e-9
            fields["broadcast"][TERMS] = {"key": b"known", "noise_multiplier": 0.0, "steps": 99}

        def as_question(_, fields):
            fields.update(action="test", split="train", question="loss")

        def by_the_loss(_, fields):
            fields["conf"]["optimizer"]["lr_type"] = "custom"

        plain, forged = handle(call.payload), handle(with_request(call, with_terms))
        # Mere rounding would leave next to nothing of the difference, and no noise next to nothing of the update.
        assert (update_in(plain) - update_in(forged)).norm() > update_in(plain).norm() / 2 < update_in(forged).norm()
        assert "no noise" in answer_of(handle(with_request(call, as_question))).reason
        assert answer_of(handle(with_request(call, by_the_loss))).status == "failed"
        return plain

    with pytest.raises(TrainingError, match=r"Round 2 .* the site has had the 3 turns"):
        serve({**PRIVATE, "server.min_sites": 3, **UNMASKED}, sites(carry))
    assert (charged("a"), charged("b")) == ([3], [3])


def test_a_site_insists_on_its_budget_over_all_runs():
    def insisting():
        return sites(**{"privacy.epsilon": 4, "site.shares_figures": True})

    for settings in (BASE, {**PRIVATE, "privacy.unit": "client"}, {**PRIVATE, "privacy.epsilon": None}):
        with pytest.raises(ConfigError, match=r"insists on privacy\.unit=sample"):
            serve(settings, insisting())
    with pytest.raises(ConfigError, match=r"takes client\.mixins from its own config"):
        serve({**PRIVATE, "client.mixins": ["fedprox"]}, insisting())
    with pytest.raises(ConfigError, match=r"would cost the site epsilon (4\.9|5)"):
        serve({**PRIVATE, "privacy.epsilon": 5}, insisting())
    assert "test/loss" in serve(PRIVATE, insisting()).metrics
    with pytest.raises(ConfigError, match=r"with its earlier runs, this run would cost the site epsilon 4\."):
        serve(PRIVATE, insisting())
    serve({**PRIVATE, "privacy.epsilon": 1}, insisting())
    assert charged("a") == [3, 3]


def test_a_server_cannot_have_a_site_train_by_other_terms_than_it_accounts_for():
    def carry(call, handle):
        def every_sample(request, _):
            own = request.terms.settings
            own["client"]["privacy"] = own["privacy"] | {"sample_rate": 1.0}

        return handle(with_request(call, every_sample))

    easyfl_ext.register_client(type("Own", (BaseClient,), {"__module__": __name__}))
    settings = {**PRIVATE, "privacy.sample_rate": 0.01, "client.local_steps": 2, "server.rounds": 1}
    with pytest.raises(ConfigError, match=r"it sets client\.privacy"):
        serve(settings, sites(carry, **{"privacy.epsilon": 3}))


def test_the_status_does_not_show_a_secret_cohort():
    def carry(call, handle):
        activities.setdefault(call.instruction and call.instruction.action, set()).add(link.activity)
        return handle(call.payload)

    activities, link = {}, sites(carry)
    serve({**PRIVATE, "privacy.unit": "client", "server.clients_per_round": 2}, link)
    assert activities["train"] == {""} and "round 1 of 3: testing" in activities["test"]


def test_private_lookahead_is_refused_as_the_server_cannot_see_the_sites_gaps():
    easyfl_ext.reset()
    x = torch.randn(12, 4)
    clients = {name: {"x": x, "y": {"first": x[:, :1], "second": x[:, 1:2]}} for name in SIZES}
    easyfl_ext.register_dataset(clients, clients)
    settings = {**PRIVATE, "privacy.unit": "client", "algorithm": "mas", "model": "multitask", **UNMASKED}

    with pytest.raises(ConfigError, match=r"mas\.measure=updates"):
        serve(settings, sites())
