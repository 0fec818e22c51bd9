"""Sites that answer messages alone give the simulation's bits, and each side is left with an ordinary run folder."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, DataError, FederatedTensorDataset, registry
from easyfl_ext.deploy import server
from easyfl_ext.server import MODEL
from tests.algorithms.mas.mas_support import register_tasks
from tests.deploy.in_process import AS_DEPLOYED, SIZES, UNMASKED, InProcess, deployed
from tests.sums.test_simulation import SUMS
from tests.support import (
    BASE,
    assert_close,
    assert_identical,
    assert_same_run,
    client_data,
    mostly_slow,
    register_problem,
    run,
    seeded_model,
)
from tests.text_support import SPEAKERS, WORDS, speeches, write_csv

NOT_HERE = ("describe", "glm", "cox", "mas", "ffalora", "fedexlora")


def can_be_deployed(algorithm):
    try:
        server.check({"algorithm": algorithm})
    except ConfigError:
        return False
    return algorithm not in NOT_HERE


def assert_as_simulated(settings):
    result, link = deployed(settings)
    simulated = run({**AS_DEPLOYED, **settings, "server.secure_aggregation": link.wire[0][0].request.terms.is_masked})
    assert_same_run(simulated, result, personal=False)
    for name, site in link.running.items():
        assert site.is_finished
        assert_identical(easyfl_ext.open_run(site.run_dir).client_model(name), simulated.client_model(name))
    return result, link


@pytest.mark.parametrize("algorithm", mostly_slow(filter(can_be_deployed, registry.algorithms), ("fedrep",)))
def test_an_algorithm_gives_the_simulations_bits(algorithm):
    register_problem(seeded_model(norm=True, dropout=0.2), SIZES)
    assert_as_simulated({"algorithm": algorithm, "server.clients_per_round": 2, "metrics": ["f1"]})


ON_SUMS = ("fedavg", "fedprox", "fedadam", "feddyn", "scaffold", "fednova", "qfedavg", "fedrep", "moon", "fedproto")


@pytest.mark.parametrize("algorithm", mostly_slow(ON_SUMS, ("scaffold",)))
def test_an_algorithm_gives_the_simulations_bits_under_masks(algorithm):
    register_problem(seeded_model(norm=True, dropout=0.2), SIZES)
    settings = {"algorithm": algorithm, "metrics": ["f1", "auc"]}
    result, _ = assert_as_simulated({**settings, "server.secure_aggregation": True})
    assert_close(result, run({**AS_DEPLOYED, **settings}))


@pytest.mark.slow
def test_mas_through_its_split():
    register_tasks(shuffled=True)
    result, _ = assert_as_simulated({"algorithm": "mas", "mas.merge_rounds": 1, "server.secure_aggregation": True})
    assert len(result.summary["groups"]) == 2


class HandWritten(BaseClient):
    turns = 0

    def train(self, conf, device="cpu"):
        self.turns += 1
        optimizer = torch.optim.SGD(self.model.parameters(), conf.optimizer.lr * conf.own.factor / self.turns)
        for x, y in self.train_data.loader(conf.batch_size, self.cid, shuffle=True, seed=conf.seed):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(x), y).backward()
            optimizer.step()


@pytest.mark.slow
def test_an_easyfl_style_pair():
    class Halving(BaseServer):
        def aggregation(self):
            models = list(self.get_client_uploads()[MODEL].values())
            self.set_model(self.aggregate(models, [1.0] * len(models)), load_dict=True)
            self.conf.own.factor /= 2

    register_problem(sizes=SIZES)
    easyfl_ext.register_client(HandWritten)
    easyfl_ext.register_server(Halving)
    assert_as_simulated({"own.factor": 3.0})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"server.clip_norm": 0.05, "server.dropout_rate": 0.3},
        {"server.aggregation_strategy": "median"},
        {"server.aggregation_strategy": "equal", "server.client_share": 0.7, "client.local_test": True},
        {"attack.type": "sign_flip", "attack.share": 0.3},
        {"privacy.epsilon": 5, "privacy.clip_norm": 0.5, "privacy.noise_seed": 1},
    ],
    ids=str,
)
def test_transforms_and_rules(settings):
    register_problem(sizes=SIZES)
    assert_as_simulated(settings)


@pytest.mark.slow
def test_a_codec_shrinks_what_crosses_the_wire():
    register_problem(nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 3)), SIZES)
    _, link = assert_as_simulated({"compression.upload": "topk", "compression.ratio": 0.05, "server.rounds": 2})
    assert max(len(answer) for _, answer in link.wire) < 0.15 * 4 * 16_003


@pytest.mark.slow
def test_frozen_weights_are_named_unless_a_site_has_built_others(caplog):
    def model():
        return nn.Sequential(nn.Linear(4, 2000).requires_grad_(False), nn.Linear(2000, 3))

    register_problem(model, SIZES)
    first, link = assert_as_simulated({"server.rounds": 1})
    assert not any("0.weight" in call.instruction.weights for call, _ in link.wire if call.instruction)

    conf = {**BASE, "server.rounds": 1, "seed": 1, "init_from": str(first.run_dir)}
    link = InProcess({name: {"site.client": name, "execution.threads": 1} for name in SIZES})
    assert_identical(server.serve(conf, link), run({**AS_DEPLOYED, **conf, **SUMS}))
    assert "every request carries them" in caplog.text


@pytest.mark.slow
def test_each_site_with_only_its_own_data_and_a_server_with_none():
    train, test = client_data(SIZES), client_data(dict.fromkeys(SIZES, 5), seed=1)
    for part in (train, test):
        part["a"]["y"].clamp_(max=1)  # This site never sees the last class.
    easyfl_ext.register_dataset(FederatedTensorDataset(train), FederatedTensorDataset(test), name="all")
    for name in SIZES:
        easyfl_ext.register_dataset(train[name], test[name], name=name)
    conf = {**BASE, "model": "mlp", "model_args.hidden": [6], "data.validation_split": 0.2, "metrics": ["auc"]}
    conf |= UNMASKED
    own = {"model_args.hidden": [6], "execution.threads": 1}
    link = InProcess({name: {"data.dataset": name, **own} for name in SIZES})
    result, simulated = server.serve(conf, link), run({**AS_DEPLOYED, **conf, "data.dataset": "all"})
    assert_identical(result, simulated)
    for tag in ("test/accuracy", "test/loss", "val/loss", "test/auc_mean"):
        assert result.metrics[tag] == pytest.approx(simulated.metrics[tag])
    assert {key for reply in link.replies("test") for key in reply.measured.kept} == {"rows"}


@pytest.mark.slow
def test_the_servers_folder_is_an_ordinary_one():
    register_problem(sizes=SIZES)
    result, link = deployed({"algorithm": "feddyn"})
    opened = easyfl_ext.open_run("server")
    assert (opened.clients, opened.history) == (list(SIZES), result.history)
    assert_identical(easyfl_ext.load_model("server"), result)
    assert easyfl_ext.resume("server").summary["rounds"] == 3
    with pytest.raises(DataError, match="at its sites"):
        opened.client_model("a")
    with pytest.raises(ConfigError, match="needs its sites"):
        easyfl_ext.resume("server", ["server.rounds=5"])
    with pytest.raises(ConfigError, match="one site's part"):
        easyfl_ext.resume(link.running["a"].run_dir, ["server.rounds=5"])

    longer = run({**AS_DEPLOYED, "algorithm": "feddyn", "server.rounds": 5, **SUMS})
    assert_same_run(server.resume("server", link, ["server.rounds=5"]), longer, personal=False)
    assert_identical(easyfl_ext.load_model(link.running["a"].run_dir), longer)
    asked = len(link.wire)
    assert server.serve({**BASE, "algorithm": "feddyn"}, link, Path("server")).summary["rounds"] == 5
    assert len(link.wire) == asked
    with pytest.raises(ConfigError, match="seed cannot change"):
        server.serve({**BASE, "algorithm": "feddyn", "seed": 1}, link, Path("server"))


@pytest.mark.slow
def test_report_and_export_take_the_servers_folder():
    register_problem(sizes=SIZES)
    deployed()
    easyfl_ext.report(["server"], out="report")
    assert "fedavg" in (Path("report") / "report.html").read_text()
    assert (easyfl_ext.export("server", "exported") / "model.safetensors").exists()


@pytest.mark.slow
def test_a_site_logs_every_answer_and_keeps_runs_of_one_name_apart():
    register_problem(sizes=SIZES)
    _, link = deployed({"server.rounds": 1, **UNMASKED})
    first = link.running["a"].run_dir
    server.serve({**BASE, "server.rounds": 1, "seed": 1}, link, Path("elsewhere/server"))
    assert first.name == "server" != link.running["a"].run_dir.name
    lines = [json.loads(line) for line in (first.parent / "sent.jsonl").read_text().splitlines()]
    assert [line["bytes"] for line in lines] == [len(answer) for call, answer in link.wire if call.site == "a"]
    trained = next(line for line in lines if line.get("action") == "train")
    assert trained["reply"]["update"]["head.weight"] == "float32 (3, 5)"
    masked = [line for line in lines if line.get("action") == "train"][-1]
    assert '[["update","head.weight"],"float32",[3,5]]' in masked["slots"] and masked["masked_bytes"] > 8 * 43


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "ffalora", "fedexlora"])
def test_lora_with_a_text_file_at_each_site(algorithm, gpt2):
    lora = {"model_args.name": str(gpt2), "model_args.lora": {"r": 2, "lora_alpha": 6}}
    conf = {**BASE, **lora, "algorithm": algorithm, "model": "hf", "server.rounds": 2, "client.local_steps": 2}
    conf["server.secure_aggregation"] = algorithm != "fedexlora"
    rows, own = speeches(), {**lora, "data.dataset": "text", "data.client_column": "speaker", "execution.threads": 1}
    files = {
        name: write_csv([row for row in rows if row["speaker"] == name], f"{name}.csv") for name in sorted(SPEAKERS)
    }
    link = InProcess({name: {**own, "data.root": file} for name, file in files.items()})
    result = server.serve(conf, link)
    assert_identical(result, run({**AS_DEPLOYED, **conf, **own, "data.root": write_csv(rows)}))
    assert_identical(easyfl_ext.load_model(next(iter(link.running.values())).run_dir), result)
    assert all(call.instruction.frozen for call, _ in link.wire if call.instruction)


@pytest.mark.slow
def test_the_server_takes_over_what_mas_measures_on_a_batch():
    register_tasks()
    result, _ = assert_as_simulated({"algorithm": "mas", "mas.merge_rounds": 1, "mas.splits": "auto"})
    assert result.summary["estimated_time"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("last_words", [(9, 9), (5, 9)])
def test_sites_texts_may_have_other_words_and_their_folders_stay_unknown(last_words, gpt2):
    own = {"model_args.name": str(gpt2), "data.dataset": "text", "execution.threads": 1}
    files = {
        name: write_csv([{"text": " ".join(WORDS[first:last])} for first in (0, 1, 2) * 2], f"{name}.csv")
        for name, last in zip("ab", last_words, strict=True)
    }
    link = InProcess({name: {**own, "data.root": file} for name, file in files.items()})
    result = server.serve({**BASE, "model": "hf", "model_args.name": str(gpt2), "server.rounds": 1}, link)
    assert not any(str(gpt2).encode() in answer for _, answer in link.wire)
    easyfl_ext.export(result.run_dir, "exported")
    assert list(Path("exported").glob("tokenizer*"))
