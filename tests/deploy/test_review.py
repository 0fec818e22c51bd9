"""A site under manual approval: what its reviewer reads, and what an approval is for."""

import re
from pathlib import Path

import pytest

from easyfl_ext import ConfigError
from easyfl_ext.cli import main
from easyfl_ext.deploy.server import resume, serve
from easyfl_ext.deploy.studies import Studies
from tests.algorithms.mas.mas_support import register_tasks
from tests.deploy.in_process import SIZES, InProcess, answer_of, with_request
from tests.deploy.test_gate import STUDY, column, hospitals, patients
from tests.support import BASE, register_problem

BRIEF = {**BASE, "server.rounds": 1, "tracking.sinks": []}


def reviewing(link, site, *decision):
    """Has the site's reviewer decide on each study that waits. Returns the list of their ids, as it grows."""
    decided = []

    def carry(call, handle):
        answer = handle(call.payload)
        if call.site == site and answer_of(answer).status == "waiting":
            assert not answer_of(answer).content
            assert main(["deploy", "review", f"sites/{site}"]) == 0
            decided.append(Studies(Path("sites", site)).all()[-1].id)
            assert main(["deploy", "review", f"sites/{site}", decided[-1], *decision]) == 0
        return answer

    link.carry = carry
    return decided


def manual(**own):
    register_problem(sizes=SIZES)
    configs = {name: {"site.client": name, "execution.threads": 1} for name in SIZES}
    return InProcess(configs | {"a": configs["a"] | {"site.approval": "manual", **own}})


def test_the_reviewer_reads_what_would_leave_and_the_server_hears_why_it_is_declined(capsys):
    own = {"north": {"site.approval": "manual", "client.batch_size": 20}}
    link = hospitals(dict.fromkeys(("north", "south", "east"), patients(ward=column(["a", "b"]))), own=own)
    reviewing(link, "north", "--decline", "no ethics vote")
    with pytest.raises(ConfigError, match="Site 'north' declines: its reviewer has declined the study: no ethics vote"):
        serve({**STUDY, "task_id": "sepsis"}, link)
    shown = " ".join(capsys.readouterr().out.split())
    for words in (
        *(
            "'sepsis' trains a model by fedavg for 1 rounds",
            "table in ",
            "north.csv",
            "Its sites are north, south, east",
        ),
        *("columns lab, ward", "categories of ward that 5 or more", "target ill, and its values no, yes"),
        *("only as sums over the 3 sites", "client.batch_size = 20 (this site's; the server asks for 8)"),
    ):
        assert words in shown
    assert not any(answer_of(answer).content for call, answer in link.wire if call.site == "north")


@pytest.mark.slow
def test_an_approval_is_for_one_run_of_one_config():
    decided = reviewing(link := manual(), "a", "--approve")
    serve(BRIEF, link, Path("server"))
    call = next(call for call, _ in reversed(link.wire) if call.trains("a"))
    assert len(decided) == 1

    def status(change):
        return answer_of(link.running["a"].handle(with_request(call, change))).status

    link.restart("a")
    assert status(lambda *_: None) == "done"
    assert status(lambda _, fields: fields["conf"].update(batch_size=5)) == "waiting"
    assert status(lambda _, fields: fields.update(round_id=1)) == "refused"
    resume("server", link, ["server.rounds=2"])
    assert len(decided) == 2 and "server.rounds = 2" in Studies(Path("sites/a")).find(decided[1]).record["text"]
    serve(BRIEF, link, Path("again/server"))
    serve({**BRIEF, "seed": 1}, link, Path("other/server"))
    assert len(set(decided)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{"unit": "sample"}, {"unit": "client"}], ids=str)
def test_what_the_server_fills_in_needs_no_second_approval(privacy):
    decided = reviewing(link := manual(), "a", "--approve")
    serve({**BRIEF, "privacy": privacy | {"epsilon": 3, "clip_norm": 1}}, link)
    assert len(decided) == 1


@pytest.mark.slow
def test_an_approval_can_be_withdrawn_in_the_middle_of_a_run():
    decided = reviewing(link := manual(), "a", "--approve")
    approve = link.carry

    def carry(call, handle):
        if call.trains("a", 1):
            main(["deploy", "review", "sites/a", decided[0], "--decline", "consent withdrawn"])
        return approve(call, handle)

    link.carry = carry
    with pytest.raises(ConfigError, match="consent withdrawn"):
        serve({**BRIEF, "server.rounds": 3}, link)


@pytest.mark.slow
def test_a_sites_refusal_of_the_servers_config_reaches_the_server_with_its_reason():
    link = manual(**{"site.approval": "auto", "client.optimizer.type": "Adam"})
    with pytest.raises(ConfigError, match=r"Site 'a' refuses the request: .*SCAFFOLD.*SGD"):
        serve({**BRIEF, "algorithm": "scaffold"}, link)


def test_a_decision_needs_the_id_of_a_study_that_is_there(capsys):
    Path("site").mkdir()
    Path("site/sent.jsonl").touch()
    assert [
        main(["deploy", "review", *words]) for words in (["site"], ["site", "--approve"], ["site", "1a"], ["."])
    ] == [0, 2, 2, 2]
    assert re.search(r"(?s)Name the study.*no study '1a'.*neither", capsys.readouterr().err)


@pytest.mark.slow
def test_mas_needs_one_approval_whatever_the_run_is_called():
    register_tasks()
    link = InProcess(
        {name: {"site.client": name, "site.approval": "manual" if name == "p" else "auto"} for name in "pqr"}
    )
    decided = reviewing(link, "p", "--approve")
    serve({**BASE, "algorithm": "mas", "mas.merge_rounds": 1, "task_id": "studies"}, link)
    assert [study.id for study in Studies(Path("sites/p")).all()] == decided and len(decided) == 1
