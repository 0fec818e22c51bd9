"""Breast cancer survival in TCGA's six regions, on FLamby's split. Takes key=value; data.root is the files' folder."""

import csv
import statistics
import sys
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

import easyfl_ext
from easyfl_ext.datasets import DataBundle, FederatedTensorDataset
from easyfl_ext.tasks import survival_task

CONFIG = Path(__file__).with_name("config.yaml")
SEEDS = range(5)


def read(file: Path) -> list[list[str]]:
    if not file.is_file():
        raise easyfl_ext.DataError(f"There is no {file}. Set data.root to the folder that has FLamby's two files.")
    with file.open(newline="", encoding="utf-8") as lines:
        return list(csv.reader(lines))[1:]


@easyfl_ext.register_dataset(name="tcga_brca")
def tcga_brca(conf: DictConfig) -> DataBundle:
    """A patient's row has an id, 39 features, the event and the time. The split has rows like `ID,train,train_0`."""
    root = Path(conf.data.root)
    patients = {pid: list(map(float, cells)) for pid, *cells in read(root / "brca.csv")}
    splits: dict[str, dict[str, list[list[float]]]] = {"train": {}, "test": {}}
    for pid, split, part in read(root / "train_test_split.csv"):
        splits[split].setdefault(f"region{part[-1]}", []).append(patients[pid])
    train, test = (
        FederatedTensorDataset(
            {cid: {"x": torch.tensor(rows)[:, :-2], "y": torch.tensor(rows)[:, [-1, -2]]} for cid, rows in own.items()}
        )
        for own in splits.values()
    )
    mean_time = statistics.fmean(row[-1] for rows in splits["train"].values() for row in rows)
    return DataBundle(train, test, tasks={"": survival_task(mean_time)})


@easyfl_ext.register_model(name="linear_hazard")
class LinearHazard(nn.Linear):
    """Linear in the features, as FLamby's model is. Age enters in decades from 60, as the others are 0 or 1."""

    def __init__(self, intervals: int = 1) -> None:
        super().__init__(39, intervals)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(torch.cat([(x[:, :1] - 60) / 10, x[:, 1:]], dim=1))


def main(overrides: list[str]) -> list[easyfl_ext.RunResult]:
    results = [easyfl_ext.run(easyfl_ext.load_config(CONFIG, [*overrides, f"seed={seed}"])) for seed in SEEDS]
    for tag in ("test/c_index", "test/c_index_within_sites", "personal/c_index"):
        if tag in results[0].metrics:
            values = [result.metrics[tag] for result in results]
            by_seed = ", ".join(f"{value:.3f}" for value in values)
            print(f"{tag}: {statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f} ({by_seed})")
    return results


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except easyfl_ext.EasyFLError as error:
        sys.exit(f"Error: {error}")
