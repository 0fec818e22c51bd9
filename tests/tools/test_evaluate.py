import shutil

import pytest
import safetensors.torch
import torch

import easyfl_ext
from easyfl_ext import BaseServer, evaluate
from easyfl_ext.cli import main
from tests import support
from tests.datasets.readers.table_support import train, visits, write

QUICK = ("fedavg", "centralized", "scaffold", "fedrep", "fedbn", "ditto", "local")


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("algorithm", support.mostly_slow(support.CLASSIFICATION_ALGORITHMS, QUICK))
@pytest.mark.wide
def test_the_logged_figures_come_back_and_nothing_is_written(algorithm, tmp_path):
    support.register_problem(support.seeded_model(norm=True, dropout=0.3))
    result = support.run({"data.validation_split": 0.2, "server.rounds": 2}, algorithm=algorithm)
    before, streams = snapshot(tmp_path), torch.get_rng_state()
    assert evaluate(result.run_dir) == result.metrics != {}
    assert snapshot(tmp_path) == before
    assert torch.equal(torch.get_rng_state(), streams)


def test_random_draws_in_an_evaluation_are_repeated():
    class Drawing(BaseServer):
        def post_test(self):
            self.track("test/draw", torch.rand(()))

    support.register_problem()
    easyfl_ext.register_server(Drawing)
    settings = {"server.test_all": False, "server.clients_per_round": 2, "server.test_every": 2}
    result = support.run(settings, test_mode="test_in_client")
    assert evaluate(result.run_dir) == result.metrics
    assert result.metrics["test/draw"] != result.history[1]["test/draw"]


def test_a_private_recommender_is_evaluated_without_its_secret():
    conf = {"algorithm": "sgdmf", "server.rounds": 2, "client.local_steps": 2, "execution.backend": "inline"}
    result = easyfl_ext.run({**conf, "privacy.log_raw_figures": True})
    assert evaluate(result.run_dir) == result.metrics != {}
    with pytest.raises(easyfl_ext.ConfigError, match="log_raw_figures=true"):
        evaluate(result.run_dir, ["privacy.log_raw_figures=false"])


def test_the_command_measures_the_saved_model_and_takes_moved_data(capsys):
    write(visits())
    result = train(algorithm="mas")
    assert len(result.summary["groups"]) == 2
    shutil.move("visits.csv", "moved.csv")
    command = ["evaluate", str(result.run_dir), "data.root=moved.csv"]
    assert main(command[:2]) == 2
    assert main(command) == 0
    assert "Every figure equals the logged one." in capsys.readouterr().out
    file = result.run_dir / "model.safetensors"
    zeros = {name: torch.zeros_like(value) for name, value in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(zeros, file)
    assert main(command) == 0
    assert "differ from the log" in capsys.readouterr().out
    assert evaluate(result.run_dir, command[2:])["test/loss/outcome"] == pytest.approx(0.693147)
