"""What a class, a rule, an attack or a codec needs of a run. `conflicts` says which runs cannot give it."""

from collections.abc import Iterator
from enum import Enum

from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_core

__all__ = ["Need"]


class Need(Enum):
    """Declare these in a class's `needs`: a set, or a class method from the run's config to one."""

    OWN_SELECTION = "chooses the round's clients"
    OWN_DISTRIBUTION = "hands out the turns"
    OWN_DOWNLOAD = "changes what the round's clients download"
    COHORT = "reads who took part in a round"
    SINGLE_UPLOADS = "takes each upload as a whole model"
    OWN_MEAN = "combines the uploads by itself"
    PLAIN_MEAN = "counts on a weighted mean of the uploads"
    UNCLIPPED_UPLOADS = "uses the uploads as they came"
    GROUPS = "combines uploads group by group"
    MODEL_PER_CLIENT = "sends each client a model of its own"
    PEERS = "has clients send their models to each other"
    SEVERAL_MODELS = "keeps several global models"
    ONE_GLOBAL_MODEL = "steps one global model"
    SAME_VERSION = "counts on all clients having one version of the model"
    ASYNCHRONY = "is asynchronous"
    SINGLE_ARRIVALS = "steps on each arrival"
    SPLIT_MODEL = "splits the model during the run"
    FIXED_ARCHITECTURE = "counts on one model whose parts keep their names"
    NARROW_MODELS = "gives clients narrower models"
    FULL_WIDTH = "sends tensors of the whole model's shape"
    CHANGING_WIDTHS = "draws the clients' widths anew in each round"
    KEPT_WEIGHTS = "keeps weights from a client's last turn"
    WHOLE_MODELS = "needs clients that keep no part of the model"
    PERSONAL_MODELS = "makes personal models"
    NO_UPDATES = "uploads no weights"
    EXACT_SUMS = "adds up statistics over all rows of all clients"
    EXTRAS = "sends extras"
    OWN_WEIGHT = "sets its own aggregation_weight"
    QUESTIONS = "goes by what clients answer about their data"
    READS_CLIENTS = "reads clients' attributes"
    WRITES_CLIENTS = "sets clients' attributes"
    TRANSPORT = "reaches the clients past the round's hooks"
    CLIENT_SIZES = "goes by the clients' sizes"
    RAW_FIGURES = "reads the clients' figures"
    NOISY_FIGURES = "acts on the clients' figures"
    TASK_FIGURES = "acts on figures that a client has only for its own tasks"
    TEST_FIGURES = "reads the test figures"
    HELD_OUT_DATA = "reads the held-out data"
    SERVER_DATA = "trains on data at the server"
    ALL_DATA = "arranges all the clients' data"
    FITS_DATA = "may take statistics from the clients' rows"
    POOLED_CLIENTS = "pools the clients"
    OWN_LOOP = "trains in a way of its own"
    OWN_BATCHES = "draws its own batches"
    RAW_DATA = "reads its data or its losses outside a step"
    CARRIED_BATCHES = "carries each batch on to the next step"
    OWN_NOISE = "adds noise of its own"
    HONEST_UPDATES = "waits for the honest updates"


#: What a class needs if it defines one of these names. EasyFL's classes declare nothing else.
IMPLIED = {
    "server": {
        "selection": Need.OWN_SELECTION,
        "distribution_to_train": Need.OWN_DISTRIBUTION,
        "compression": Need.OWN_DOWNLOAD,
        **dict.fromkeys(("aggregation", "aggregate", "decompression", "keep_uploads"), Need.SINGLE_UPLOADS),
        **dict.fromkeys(("group_for_download", "combine_groups"), Need.GROUPS),
        "weights_for_client": Need.MODEL_PER_CLIENT,
        "restore_architecture": Need.SAME_VERSION,
        "figures_acted_on": Need.NOISY_FIGURES,
        "test_in_client": Need.RAW_FIGURES,
        "test_in_server": Need.HELD_OUT_DATA,
        "track_test_results": Need.TEST_FIGURES,
        "needs_own_data": Need.SERVER_DATA,
        "arrange_data": Need.ALL_DATA,
    },
    "client": {"run_epochs": Need.OWN_LOOP, "load_loader": Need.OWN_BATCHES, "personalize": Need.PERSONAL_MODELS},
}
#: The worst that a hook may do, which is presumed of a class that sets no `needs`.
PRESUMED = {
    "server": {
        **dict.fromkeys(("aggregation", "aggregate"), Need.OWN_MEAN),
        "apply_update": Need.ONE_GLOBAL_MODEL,
    },
    "client": {},
}
#: What a class may do under `only_logs`, in any run, unless it declares the need.
LOGGING = frozenset({Need.RAW_FIGURES, Need.TEST_FIGURES, Need.HELD_OUT_DATA, Need.RAW_DATA, Need.TRANSPORT})


def needs_of(cls: type, kind: str, conf: object) -> dict[Need, str]:
    """The needs of a `kind` of class and of its bases, each with the first class or hook that has it."""
    found: dict[Need, str] = {}
    for base in cls.__mro__[:-1]:
        for need, who in _needs_of_one(base, kind, conf):
            found.setdefault(need, who)
    return found


def checked(needs: object, who: str) -> frozenset[Need]:
    if not (isinstance(needs, set | frozenset | tuple | list) and all(isinstance(need, Need) for need in needs)):
        raise ConfigError(f"The needs of {who} must be a set of easyfl_ext.Need, not {needs!r}.")
    return frozenset(needs)


def _needs_of_one(cls: type, kind: str, conf: object) -> Iterator[tuple[Need, str]]:
    name, members = cls.__name__, vars(cls)
    declared = members.get("needs", ())
    declared = declared.__get__(None, cls)(conf) if isinstance(declared, classmethod) else declared
    yield from ((need, name) for need in checked(declared, name))
    if is_core(cls):
        return
    waived = LOGGING if members.get("only_logs") else ()
    for table in (IMPLIED, {} if "needs" in members else PRESUMED):
        hooks = table.get(kind, {}).items()
        yield from ((need, f"{name}.{hook}") for hook, need in hooks if members.get(hook) and need not in waived)
    # No guard could tell at run time, so only this very declaration lifts it.
    if kind == "server" and "arrange_data" in members and Need.ALL_DATA not in declared:
        yield Need.FITS_DATA, f"{name}.arrange_data"
    if kind == "server" and "weights_for_client" in members:
        yield Need.GROUPS, f"{name}.weights_for_client"
    if kind == "client" and "train" in members and "run_epochs_calls" not in members:
        yield Need.OWN_LOOP, f"{name}.train"
