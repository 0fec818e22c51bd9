"""How a guarantee is stated, and what a resume must leave as it is for it to hold."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from easyfl_ext.errors import ConfigError

#: A summary's `guarantee` where nothing voids it.
HOLDS = "holds"
#: Neighbouring data sets differ in that one lacks a unit's data, or has a blank, with no gradient, in its place.
RELATION, ZERO_OUT = "add_or_remove", "zero_out"
_CHANGES = {RELATION: "added or removed", ZERO_OUT: "used or blanked"}
_UNCHECKED = "unchecked, as the run was stored without the checks of its lists, divisor and weights"


def stored_verdict(privacy: Mapping[str, Any]) -> str | None:
    """A summary that has a calibration and names no relation says "holds" for every run with secret noise."""
    is_unchecked = privacy.get("guarantee") == HOLDS and "calibration" in privacy and "relation" not in privacy
    return _UNCHECKED if is_unchecked else privacy.get("guarantee")


def is_of_section(privacy: object) -> bool:
    """Whether a summary's `privacy` is that of the config section, and not an algorithm's own."""
    return isinstance(privacy, dict) and privacy.keys() >= {"relation", "covered", "outside"}


def describe(privacy: Mapping[str, Any]) -> str:
    """A summary's `privacy` in words.

    Args:
        privacy: The field `privacy` of a summary.
    """
    if privacy["epsilon"] is None:
        return f"Privacy: {privacy['guarantee']}."
    spent = (
        f"epsilon {privacy['epsilon']:.4g} at delta {privacy['delta']:g} for each {privacy['unit']} "
        f"{_CHANGES[privacy.get('relation', RELATION)]} (noise multiplier {privacy['noise_multiplier']:.4g}, "
        f"sample rate {privacy['sample_rate']:g}, {privacy['steps']} steps)"
    )
    if (verdict := stored_verdict(privacy)) != HOLDS:
        return f"Privacy: the guarantee is {verdict}. The noise is that for {spent}."
    if not is_of_section(privacy):
        return f"Privacy: {spent}."
    return f"Privacy: {spent}.\nIt covers {', '.join(privacy['covered'])}. It does not cover {privacy['outside']}."


def check_resume(before: DictConfig, after: DictConfig, section: str, data: str, *rounding: str) -> None:
    """Refuse a change by which a run could spend more. `rounding` has further keys that would change its bits.

    Args:
        before: The stored config.
        after: The config of the resume.
        section: The section that has `noise_seed`.
        data: What the message calls the data.
        *rounding: Further keys that must stay.
    """
    replay = "lost steps must be replayed exactly, or they would be spent twice"
    reasons = {"server.rounds": f"its privacy budget was spread over {before.server.rounds} rounds"}
    reasons |= dict.fromkeys(("device", "execution.threads", *rounding), replay)
    if before[section].noise_seed is None:
        reasons["stop"] = "it cannot go on once it has ended, as its key is then erased"
    for key, reason in reasons.items():
        if OmegaConf.select(before, key) != OmegaConf.select(after, key):
            raise ConfigError(
                f"{key} cannot change when a private run resumes: {reason}. Resume it as it was. "
                f"A new run on the same {data} spends a budget of its own, on top of this one."
            )
