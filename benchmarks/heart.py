"""Accuracy on the four heart-disease hospitals, with the rows, features and split of FLamby's Fed-Heart-Disease.

python benchmarks/heart.py FOLDER_OF_THE_FOUR_FILES

FLamby (Ogier du Terrail et al., 2022) drops slope, ca and thal, and then every row with a gap. It keeps a cholesterol
of 0, and tests on 34% of each hospital. Its pooled model, like a run here, is scaled by all training rows together.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import easyfl_ext
from easyfl_ext.datasets.partition_file import Partition

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "heart.yaml"
TRAINING_SHARE, SPLIT_SEED, SEEDS = 0.66, 43, range(5)


def write_flamby_rows(raw: Path, out: Path) -> dict[str, object]:
    """The `data` section for the complete rows, and for a partition file that holds out FLamby's."""
    data, tables, train, test = easyfl_ext.load_config(CONFIG).data, list[pd.DataFrame](), {}, {}
    for file in sorted(raw.glob("*.data")):
        rows = pd.read_csv(file, names=list(data.columns), na_values="?")[[*data.features, "num"]].dropna()
        is_ill, start = rows.num > 0, sum(len(table) for table in tables)
        parts = train_test_split(
            start + np.arange(len(rows)),
            train_size=TRAINING_SHARE,
            test_size=1 - TRAINING_SHARE,
            random_state=SPLIT_SEED,
            stratify=is_ill if is_ill.value_counts().min() > 2 else None,
        )
        train[file.stem], test[file.stem] = map(np.sort, parts)
        tables.append(rows.assign(site=file.stem))
    pd.concat(tables).to_csv(out / "heart.csv", index=False)
    Partition(train, SPLIT_SEED, False, sum(map(len, tables)), client_test=test).save(out)
    print(f"{sum(map(len, train.values()))} training and {sum(map(len, test.values()))} test rows")
    kept = {key: data[key] for key in ("dataset", "targets", "positive", "features", "categories")}
    return kept | {"root": out / "heart.csv", "client_column": "site", "partition_file": out, "real_values": [0]}


def main(raw: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        usual = {"data": write_flamby_rows(raw, Path(folder)), "server.clients_per_round": 4, "device": "cpu"}
        usual["tracking"] = {"log_dir": folder, "log_level": "ERROR", "sinks": []}
        usual["metrics"] = ["auc", "calibration_slope"]
        for name, settings, seeds in (
            ("glm", {"algorithm": "glm"}, SEEDS[:1]),
            ("fedavg, default rounds", {}, SEEDS),
            ("fedavg, 10 rounds", {"server.rounds": 10}, SEEDS),
        ):
            results = [easyfl_ext.run(usual | settings | {"seed": seed, "server.test_every": 100}) for seed in seeds]
            print(f"{name} ({results[0].summary['rounds']} rounds)")
            for tag in ("accuracy", "auc", "calibration_slope"):
                values = [result.metrics[f"test/{tag}"] for result in results]
                spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
                print(f"  {tag:18}{statistics.fmean(values):.3f}{spread}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
