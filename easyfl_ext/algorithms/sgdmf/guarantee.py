"""Whether a run is the mechanism that was accounted for.

The accountant compares data with and without one unit. So nothing but the clipped sum may tell the two apart: not the
tables' shapes, a step's divisor, a client's weight, which clients train, or when the run ends.
"""

from omegaconf import DictConfig

from easyfl_ext.algorithms.sgdmf.dataset import USER, RatingsDataset, training_share
from easyfl_ext.algorithms.sgdmf.options import is_per_user
from easyfl_ext.errors import ConfigError
from easyfl_ext.privacy import HOLDS as HOLDS
from easyfl_ext.privacy import RELATION as RELATION
from easyfl_ext.privacy import predates

VOID = "void for whoever knows sgdmf.noise_seed"


def expected_size(train: RatingsDataset | None, clients: int, conf: DictConfig) -> float | None:
    """A client's number of training ratings as public figures give it, or None where there are none."""
    total = conf.sgdmf.expected_ratings
    if total is None and conf.sgdmf.epsilon is not None and train is not None:
        total = train.generated
    if total is None or conf.sgdmf.unit != "rating" or conf.sgdmf.calibration != "accountant":
        return None
    return total * training_share(conf.data) / clients


def gaps(train: RatingsDataset | None, conf: DictConfig, has_public_size: bool) -> list[str]:
    """What else one unit changes in this run, each with its remedy. Only a simulation has `train`."""
    options, found = conf.sgdmf, []
    if options.calibration == "formula":
        return ["the formula's noise does not deliver its epsilon (set sgdmf.calibration=accountant)"]
    unlisted = [f"sgdmf.{key}" for key in ("user_ids", "item_ids") if options[key] in (None, "")]
    if unlisted and (train is None or train.generated is None):
        found.append(f"the ids, and so the model's shape, come from the ratings (set {' and '.join(unlisted)})")
    if options.unit == "rating" and not has_public_size:
        found.append("the divisor and the weights are the clients' true counts (set sgdmf.expected_ratings)")
    if train is None:
        found.append(f"the server cannot see whether each client trains on more than one {options.unit}")
    elif _has_nearly_empty_client(train, options.unit):
        found.append(
            f"a client trains on one {options.unit} or none, and one without any is skipped (lower data.num_of_clients)"
        )
    if train is not None and options.delta * _units(train, options.unit) >= 1:
        found.append(
            f"delta allows one {options.unit} to be given away whole (set sgdmf.delta well below 1 over their number)"
        )
    if conf.client.drop_last:
        found.append("a client with less than a batch is skipped (unset client.drop_last)")
    stops_on_figures = conf.stop.target is not None or conf.stop.patience is not None
    if stops_on_figures and is_per_user(options) and options.partition == "horizontal":
        found.append("the run stops on figures from users' rows, which have no noise (unset stop.target and patience)")
    return found


def require(found: list[str], conf: DictConfig) -> None:
    """Refuse an epsilon that would not hold. A run that an earlier release began goes on, and reports none."""
    if found and conf.sgdmf.require_guarantee and not predates(3):
        raise ConfigError(
            f"sgdmf.epsilon would not hold: {'; '.join(found)}. To train without a guarantee, set sgdmf.epsilon=null, "
            "or sgdmf.require_guarantee=false, which keeps the noise."
        )


def verdict(found: list[str], has_noise_seed: bool) -> str:
    if found:
        return "none: " + "; ".join([*found, *([VOID] if has_noise_seed else [])])
    return VOID if has_noise_seed else HOLDS


def _units(train: RatingsDataset, unit: str) -> int:
    return len(train.pairs if unit == "rating" else train.pairs[:, USER].unique())


def _has_nearly_empty_client(train: RatingsDataset, unit: str) -> bool:
    holders = set(train.owners.tolist())
    for cid, place in train.clients.items():
        users = train.samples(cid).x[:, USER]
        has_two = len(users) > 1 and (unit == "rating" or bool((users != users[0]).any()))
        # One that holds no id has no rating in any data.
        if not has_two and place in holders:
            return True
    return False
