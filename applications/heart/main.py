"""Table 1, odds ratios and a risk model from four hospitals' raw files. Takes key=value; data.root is their folder."""

import sys
from pathlib import Path

import easyfl_ext

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "heart.yaml"
STUDIES = {
    "table1": ["algorithm=describe"],
    "odds": ["algorithm=glm"],
    "network": ["algorithm=fedavg", "metrics=[auc,sensitivity,specificity,brier,calibration_slope]"],
}


def main(overrides: list[str]) -> None:
    results = [
        easyfl_ext.run(easyfl_ext.load_config(CONFIG, [*overrides, *keys, f"task_id=heart/{name}"]))
        for name, keys in STUDIES.items()
    ]
    report = easyfl_ext.report(results[0].run_dir.parent)
    print(f"\n{report}\n\nThe figures are in {report.folder / 'report.html'}.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except easyfl_ext.EasyFLError as error:
        sys.exit(f"Error: {error}")
