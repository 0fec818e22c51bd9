"""The one way out for a private run's outputs. Whatever is not listed here stays inside."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from easyfl_ext.config.budgets import noisy_algorithms
from easyfl_ext.errors import ConfigError, StorageError
from easyfl_ext.types import Tree

KEY = "privacy.log_raw_figures"
#: What every guarantee covers. A summary's `privacy.covered` may name more.
_ALWAYS = ("the global model", "privacy/*")
#: The fields of a summary that follow from the config, the model and the noisy releases. MAS's come last.
_SUMMARY = (
    *("format", "status", "algorithm", "displaced_by", "decoder_paths", "kept_by_clients", "rounds", "stopped_by"),
    *("versions", "directions", "hostile_clients", "pretrained", "privacy"),
    *("affinity", "groups", "measure", "splits", "update_norms", "estimated_time"),
)
#: Those of run.json. The data's fingerprint and the sites' sizes are not among them.
_MANIFEST = (
    "format",
    "own_classes",
    "code",
    "code_edits",
    "unnamed",
    "spec",
    "answer_items",
    "pretrained",
    "filled_in",
    "configs",
)
#: The loggers, each with those below it, that speak only of the config, the files and what has passed the gate.
_LOGGERS = tuple(
    f"easyfl_ext.{name}."
    for name in (
        *("planning.choices", "coordinator.resuming", "coordinator.runs", "tracking"),
        *("storage.checkpoints", "storage.starting", "algorithms.sgdmf.server"),
        *("privacy.feature", "privacy.by_client", "privacy.by_sample"),
        *("deploy.handshake", "deploy.network", "deploy.kits", "deploy.parties", "deploy.poll", "deploy.server"),
    )
)
_HELD_BACK = "The reason may tell of a client's data, so it is in checkpoints/run.log alone."


@dataclass(frozen=True)
class Gate:
    """An open gate, as for a run without noise, lets everything pass."""

    has_guarantee: bool
    is_closed: bool
    #: Patterns of tags, and other outputs in words.
    covered: tuple[str, ...]

    @classmethod
    def of(cls, config: Mapping[Any, Any], summary: Mapping[str, Any] | None = None) -> "Gate":
        """The gate of a run, live or stored in any format. Without its `summary`, no test figure is covered."""
        privacy, summary = _section(config, "privacy"), summary or {}
        # An earlier release let a user's class have a section of this name, with keys of its own.
        has_noise = privacy.get("epsilon") is not None and "figure_share" in privacy
        has_noise |= any(
            section.get("epsilon") is not None and section.get("calibration") != "formula"
            for section in _own_budgets(config, summary)
        )
        claim = _section(summary, "privacy")
        has_guarantee = has_noise and not str(claim.get("guarantee")).startswith("none")
        is_closed = has_noise and not privacy.get("log_raw_figures")
        return cls(has_guarantee, is_closed, tuple(claim.get("covered", _ALWAYS)))

    def check_resume(self, before: "Gate") -> None:
        if self.is_closed and not before.is_closed:
            raise ConfigError(f"{KEY} cannot be turned off on resume: the run's files hold raw figures already.")

    def lets(self, tag: str) -> bool:
        """Whether a figure may leave."""
        return not self.is_closed or tag == "round" or any(fnmatchcase(tag, pattern) for pattern in self.covered)

    def lets_field(self, name: str) -> bool:
        """Whether a field of the summary may leave, or a heat map of it."""
        return not self.is_closed or name in _SUMMARY

    def lets_line(self, record: logging.LogRecord) -> bool:
        return not self.is_closed or f"{record.name}.".startswith(_LOGGERS)

    def row(self, row: Mapping[str, Any]) -> Tree:
        return {tag: value for tag, value in row.items() if self.lets(tag)}

    def summary(self, summary: Mapping[str, Any]) -> Tree:
        shown = {name: value for name, value in summary.items() if self.lets_field(name)}
        if self.is_closed and "metrics" in summary:
            best, shown["metrics"] = summary.get("best"), self.row(summary["metrics"])
            shown["best"] = (
                best | {"metrics": self.row(best["metrics"])} if best and self.lets(best["metric"]) else None
            )
        if self.is_closed and "error" in summary:
            shown["error"] = _HELD_BACK
        return shown

    def manifest(self, manifest: Mapping[str, Any]) -> Tree:
        return {name: value for name, value in manifest.items() if not self.is_closed or name in _MANIFEST}

    def reason(self, error: Exception) -> str:
        """The text of an error in training. One about the config or the disk only loses the client's name."""
        if not self.is_closed:
            return str(error)
        if isinstance(error, ConfigError | StorageError):
            return re.sub(r"^.* failed in round \d+, stage \w+: ", "", str(error))
        return f"This private run has failed. {_HELD_BACK}"

    def notice(self) -> str:
        """What a reader of the run's outputs must know."""
        covered = ", ".join(self.covered)
        if not self.has_guarantee:
            return f"Figures without noise are held back. {KEY}=true shows them." if self.is_closed else ""
        if self.is_closed:
            return f"Only what the guarantee covers is shown: {covered}. {KEY}=true shows the rest."
        return f"The guarantee covers {covered}, and none of the other figures ({KEY})."


def _own_budgets(config: Mapping[Any, Any], summary: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The sections of the algorithms that add noise of their own to a run."""
    names = [algorithm.name for algorithm in noisy_algorithms(config)]
    # Beside a user's class an earlier release stored default budgets, whatever ran. Then the summary must tell.
    has_own_claim = "privacy" in summary and "covered" not in _section(summary, "privacy")
    if "status" in summary and not has_own_claim:
        names = [name for name in names if name == config.get("algorithm")]
    return [_section(config, name) for name in names]


def _section(tree: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = tree[name] if name in tree else None  # noqa: SIM401 (a DictConfig is slow to `get` what it lacks)
    return section if isinstance(section, Mapping) else {}
