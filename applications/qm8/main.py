"""MAS on QM8's 12 properties of molecules, with laboratories as clients. Takes key=value; data.root is the file."""

import sys
from pathlib import Path

import easyfl_ext

CONFIG = Path(__file__).resolve().parents[2] / "configs" / "mas_qm8.yaml"


def main(overrides: list[str]) -> easyfl_ext.RunResult:
    result = easyfl_ext.run(easyfl_ext.load_config(CONFIG, overrides))
    print()
    for tag in sorted(result.metrics):
        if tag.split("/")[:2] in (["test", "mae"], ["personal", "mae"]):
            print(f"{tag:32}{result.metrics[tag]:.4f}")
    for place, group in enumerate(result.summary.get("groups", ()), 1):
        print(f"Group {place}: {', '.join(group)}")
    return result


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except easyfl_ext.EasyFLError as error:
        sys.exit(f"Error: {error}")
