"""The names that a paper gives to algorithms and metrics, in place of those that are typed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_SPELLINGS = (
    *("APFL", "Centralized", "Cyclic", "Ditto", "FedAdam", "FedAsync", "FedAvg", "FedAvgM", "FedBABU", "FedBN"),
    *("FedBuff", "FedDF", "FedDyn", "FedEx-LoRA", "FedExP", "FedHCA2", "FedLC", "FedNova", "FedPer", "FedProto"),
    *("FedProx", "FedRep", "FedSAM", "FedYogi", "FFA-LoRA", "Gossip", "HeteroFL", "IFCA", "LG-FedAvg", "Local", "MAS"),
    *("MaT-FL", "MOON", "Per-FedAvg", "pFedMe", "Power-of-Choice", "q-FedAvg", "SCAFFOLD", "SGDMF"),
)
_ALGORITHMS = {name.lower().replace("-", ""): name for name in _SPELLINGS}
_METRICS = {
    **{name: name.capitalize() for name in ("accuracy", "loss", "perplexity", "sensitivity", "specificity")},
    **{name: name.upper() for name in ("rmse", "mae", "auc", "f1")},
    **{"brier": "Brier score", "calibration_slope": "Calibration slope", "c_index": "C-index"},
    "c_index_within_sites": "C-index within sites",
}
_METRIC = re.compile(r"(?:(train|val|unseen)/)?(\w+)(?:/(.+))?")


@dataclass(frozen=True)
class Names:
    """Gives a text's display name. The user's own, in `given`, come before the built-in ones."""

    given: Mapping[str, str] = field(default_factory=dict)
    algorithms: Iterable[str] = ()

    def __call__(self, text: str) -> str:
        if text in self.given:
            return self.given[text]
        if text.endswith((" ↑", " ↓")):
            return self(text[:-2]) + text[-2:]
        if (parts := _METRIC.fullmatch(text)) and (name := self.given.get(parts[2]) or _METRICS.get(parts[2])):
            details = ", ".join(self.given.get(part, part) for part in (parts[3], parts[1]) if part)
            return f"{name} ({details})" if details else name
        for typed in self.algorithms:
            shown = self.given.get(typed) or _ALGORITHMS.get(typed, typed)
            # Only where it heads a label, since a name such as `local` is a word too.
            label = rf"(?:^|(?<=[,:] )|(?<= and )){re.escape(typed)}(?=$| \(| [\w.]+=)"
            text = re.sub(label, shown.replace("\\", r"\\"), text)
        return text
