"""EasyFL's keys that are not in the schema."""

import math

from easyfl_ext.config.sources import merge
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree

#: Keys for EasyFL's remote training, its tracking database and its preparation of data.
IGNORED = frozenset(
    {
        "client.round_id",
        "client.rounds",
        "client.seed",
        "client.task_id",
        "client.track",
        "data.iid_fraction",
        "data.num_workers",
        "data.user",
        "data.weights",
        "distributed",
        "index_addr",
        "is_remote",
        "local_port",
        "server.checkpoint_path",
        "server.track",
        "server_addr",
        "tracker_addr",
        "tracking.database",
        "tracking.log_file",
        "tracking.metric_file",
        "tracking.save_every",
    }
)
DELAYS = "resource_heterogeneous"


def with_easyfl_keys(tree: Tree) -> Tree:
    """A run's config as a server of the user's own gets it: with the keys that EasyFL's servers read."""
    distributed = {"backend": "nccl", "init_method": "", "world_size": 0, "rank": 0, "local_rank": 0}
    answers: Tree = {"is_distributed": False, "is_remote": False, "gpu": int(tree["device"] != "cpu")}
    if tree["client"]["task_str"]:
        # EasyFL's multi-task server saves a key that nothing sets. Under its OmegaConf 2.0, that is no error.
        answers["arch"] = tree["model"]
    return merge(answers, {"distributed": distributed, "server": {"track": False}, "client": {"track": False}}, tree)


def translated(tree: Tree) -> Tree:
    """A source with EasyFL's spellings rewritten as the schema's keys."""
    return _translate_strategy(_translate_gpu(tree))


def implied(given: Tree) -> Tree:
    """The keys that EasyFL's delays stand for. They lie under the user's own."""
    clock = _clock_of_delays(given.get(DELAYS))
    return {"clock": clock} if clock else {}


def warning_for(path: str, given: Tree) -> str | None:
    """What becomes of a key that the schema lacks, if it is EasyFL's."""
    if path == DELAYS and (clock := _clock_of_delays(given.get(DELAYS))):
        return (
            f"EasyFL's {path} stands for clock={clock}. No client sleeps, and total_time is not used: "
            "a turn's time follows from its steps and bytes, and is logged as clock/seconds."
        )
    return f"EasyFL's key {path} means nothing here and is ignored." if path in (*IGNORED, DELAYS) else None


def _translate_gpu(tree: Tree) -> Tree:
    """Rewrite `gpu: 0 | 1 | N` as a device and a number of workers."""
    if "gpu" not in tree:
        return tree
    rest = dict(tree)
    count = rest.pop("gpu")
    if not isinstance(count, int) or count < 0:
        raise ConfigError(f"gpu must be a number of GPUs, 0 for none, not {count!r}.")
    if rest.get("device", "auto") == "auto":
        rest["device"] = "cuda" if count else "cpu"
    return merge({"execution": {"workers": count}}, rest) if count > 1 else rest


def _translate_strategy(tree: Tree) -> Tree:
    """EasyFL's MAS application misspells `server.aggregation_strategy`."""
    if not isinstance(server := tree.get("server"), dict) or "aggregation_stragtegy" not in server:
        return tree
    rest = dict(server)
    return tree | {"server": {"aggregation_strategy": rest.pop("aggregation_stragtegy")} | rest}


def _clock_of_delays(section: object) -> Tree | None:
    """The section `clock` for EasyFL's `resource_heterogeneous`: log-normal speeds that vary as its delays do."""
    if not (isinstance(section, dict) and section.get("simulate")):
        return None
    kind, level, fraction = section.get("hetero_type", "real"), section.get("level", 3), section.get("fraction", 1)
    if not (isinstance(level, int | float) and isinstance(fraction, int | float) and 0 <= fraction <= 1):
        raise ConfigError(f"{DELAYS}.level must be a number, and {DELAYS}.fraction one from 0 to 1.")
    # The delays' deviation over their mean. That of `real` is of the 403 phones in EasyFL's mobile_ratio.py.
    variations = {"real": 1.29, "dir": level, "iso": 0.2 * level / math.sqrt(3)}
    if kind not in list(variations):
        raise ConfigError(f"{DELAYS}.hetero_type must be real, dir or iso, not {kind!r}.")
    variation = variations[kind] if level and section.get("sleep_group_num") != 1 else 0
    spread = round(math.sqrt(math.log((1 + variation**2) / fraction)), 2) if fraction else 0
    return {"speeds": "lognormal", "spread": spread} if spread else {"speeds": "equal"}
