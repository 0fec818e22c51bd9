"""The one table of what cannot go together. The refusals, their tests and the docs' table all come from it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from easyfl_ext.errors import ConfigError, EasyFLError
from easyfl_ext.needs import Need
from easyfl_ext.version import predates


class Setting(Enum):
    """What a config, with its data and its model, brings to a run."""

    CLIENT_PRIVACY = "privacy.unit=client"
    SAMPLE_PRIVACY = "privacy.unit=sample"
    PRIVATE_TESTS = "privacy, where the test figures are of clients' data"
    PRIVATE_HELD_OUT = "privacy, where the held-out sets belong to clients"
    PRIVATE_STATISTICS = "privacy without privacy.public_statistics"
    PRIVATE_GAPS = "privacy.unit=client, where a client may lack a task"
    EQUAL_NOISE = "privacy.unit=client without server.aggregation_strategy=equal"
    ADAPTIVE_CLIPPING = "privacy.clip_quantile"
    SITES = "real sites"
    LATE_SITES = "server.turn_timeout at real sites"
    MASKS = "secure aggregation"
    FEW_CLIENTS = "a run of fewer than three clients"
    SOME_CLIENTS = "a round that may leave out a client"
    FIGURES_BY_CLIENT = "test_method=average"
    CLOCK = "the section clock"
    DEADLINE = "clock.deadline"
    OVER_SELECTION = "clock.over_selection"
    ABSENCES = "clock.away_share or a trace's absences"
    ROBUST_RULE = "a robust server.aggregation_strategy or server.mixing"
    CLIPPING = "server.clip_norm"
    CODEC = "compression.upload"
    UPDATE_ATTACK = "an attack.type that changes updates"
    ATTACK = "attack.type"
    ORDERED_SELECTION = "server.random_selection=false"
    SKIPPED_TIMEOUTS = "server.turn_timeout with server.on_client_error=skip"
    STOP_SECONDS = "stop.seconds"
    STOP_ON_FIGURE = "stop.target or stop.patience"
    STOP_ON_CLIENTS = "stop.target or stop.patience on a figure of the clients' data"
    TASK_WEIGHTING = "client.task_weighting"
    BALANCED_CLASSES = "client.class_weights=balanced"
    ACCUMULATION = "client.virtual_batch_multiplier"
    CUSTOM_RATE = "client.optimizer.lr_type=custom"
    SPECIAL_OPTIMIZER = "client.optimizer.type=LBFGS or SparseAdam"
    LOCAL_PARTS = "a client's local_keys"
    FITTED_DATA = "preprocessing that takes statistics from the clients' rows"
    UNSEEN_CLIENTS = "data.unseen_clients"
    BATCH_NORM = "a model with BatchNorm"


Trait = Need | Setting


@dataclass(frozen=True)
class Conflict:
    """None of `subjects` goes with any of `others`."""

    subjects: tuple[Trait, ...]
    others: tuple[Trait, ...]
    reason: str
    fix: str
    #: A run that was stored in an earlier format has begun, and goes on.
    since: int = 1


_CLIENT, _SAMPLE = (Setting.CLIENT_PRIVACY,), (Setting.SAMPLE_PRIVACY,)
_PRIVATE, _ASYNCHRONOUS, _SITES = (*_CLIENT, *_SAMPLE), (Need.ASYNCHRONY,), (Setting.SITES,)
_RULE, _CLIPPING = (Setting.ROBUST_RULE,), (Setting.CLIPPING,)
_OR_SAMPLE, _OR_CLIENT = "or set privacy.unit=sample", "or set privacy.unit=client"
_ONLY_LOGS = "If the class only logs what it finds there, set only_logs = True on it"
_ALONE = "Use an attack in which each client acts alone, such as sign_flip, or a backdoor with attack.args.boost"
_UNMASKED = "set server.secure_aggregation=false, which needs site.shares_updates at each real site"
_OTHER = "Use another algorithm, or other mixins"

CONFLICTS = (
    # Any private run.
    Conflict((Need.RAW_FIGURES,), _PRIVATE, "those have no noise", _ONLY_LOGS),
    Conflict((Need.TRANSPORT,), _PRIVATE, "what it finds there has no noise", _ONLY_LOGS),
    Conflict((Need.TEST_FIGURES,), (Setting.PRIVATE_TESTS,), "those have no noise", _ONLY_LOGS),
    Conflict(
        (Need.HELD_OUT_DATA,),
        (Setting.PRIVATE_HELD_OUT,),
        "that data has no noise",
        f"Hold out data that belongs to no client. {_ONLY_LOGS}",
    ),
    Conflict((Need.QUESTIONS, Need.READS_CLIENTS), _PRIVATE, "what the clients tell has no noise", _OTHER),
    Conflict((Need.SEVERAL_MODELS,), _PRIVATE, "which model a client chooses has no noise", _OTHER),
    Conflict(
        (Need.CLIENT_SIZES,), _PRIVATE, "the sizes are private", "Give mas.splits a number, or set mas.measure=updates"
    ),
    Conflict((Need.OWN_NOISE,), _PRIVATE, "it has a budget of its own", "Set that, and leave out the section privacy"),
    Conflict((Need.OWN_DISTRIBUTION,), _PRIVATE, "the accountant must know of every turn", "Remove that hook"),
    Conflict((Need.ASYNCHRONY,), _PRIVATE, "the accountant counts rounds of one cohort", "Use a synchronous algorithm"),
    Conflict((Setting.STOP_SECONDS,), _PRIVATE, "the time that rounds take tells of the clients", "Unset it"),
    Conflict(
        (Setting.STOP_ON_CLIENTS,),
        _PRIVATE,
        "the run would stop on a figure that has no noise",
        "Unset them, or watch a held-out set that belongs to no client",
    ),
    Conflict(
        (Setting.SKIPPED_TIMEOUTS,),
        _PRIVATE,
        "a resume could not replay which turns ran out of time",
        "Unset server.turn_timeout",
    ),
    Conflict(
        (Setting.ABSENCES,), _PRIVATE, "who is away would depend on how long the others' data took", "Leave them out"
    ),
    Conflict(
        (Setting.FITTED_DATA, Need.FITS_DATA),
        (Setting.PRIVATE_STATISTICS,),
        "those statistics have no noise",
        "If they are public anyway, set privacy.public_statistics=true. Else register data that you have encoded",
    ),
    Conflict(
        (Setting.BALANCED_CLASSES,),
        (*_PRIVATE, *_SITES),
        "it counts the classes among all clients' rows",
        "List the weights, as in client.class_weights=[1,4]",
        since=3,
    ),
    # With the client as the unit.
    Conflict(
        (Need.OWN_SELECTION, Setting.ORDERED_SELECTION),
        _CLIENT,
        "clients must be sampled at random, as the accountant counts on a secret Poisson sample",
        f"Leave it out, {_OR_SAMPLE}",
    ),
    Conflict(
        (Need.COHORT,),
        _CLIENT,
        "who took part, and how many, must stay secret",
        f"Use a server that needs only the mean, {_OR_SAMPLE}",
    ),
    Conflict(
        (Need.SINGLE_UPLOADS,),
        _CLIENT,
        "it would see the uploads before the noise",
        f"Use a server whose mathematics is all in apply_update, {_OR_SAMPLE}",
    ),
    Conflict((*_RULE, Need.GROUPS), _CLIENT, "the noise is set for one plain sum", f"Leave it out, {_OR_SAMPLE}"),
    Conflict((Need.EXTRAS,), _CLIENT, "extras have no noise", f"Use another algorithm, {_OR_SAMPLE}"),
    Conflict(
        (Need.OWN_WEIGHT,),
        (Setting.EQUAL_NOISE,),
        "the noise is set for clients that weigh equally",
        f"To accept equal weights set server.aggregation_strategy=equal, {_OR_SAMPLE}",
    ),
    Conflict(
        (Need.TASK_FIGURES,),
        (Setting.PRIVATE_GAPS,),
        "a missing one counts as zero",
        "Under MAS, set mas.measure=updates",
        since=3,
    ),
    Conflict((Need.POOLED_CLIENTS,), _CLIENT, "it cannot bound what one client adds", "Set privacy.unit=sample"),
    Conflict((Need.HONEST_UPDATES,), _CLIENT, "one client could move several", f"{_ALONE}, {_OR_SAMPLE}"),
    Conflict((Setting.OVER_SELECTION,), _CLIENT, "one client would push out another", "Use clock.deadline instead"),
    Conflict(
        (Setting.LATE_SITES,),
        _CLIENT,
        "a resume could not replay which sites were late",
        f"Unset server.turn_timeout, {_OR_SAMPLE}",
    ),
    # With the sample as the unit.
    Conflict(
        (Need.OWN_LOOP,),
        _SAMPLE,
        "DP-SGD cannot account for its steps",
        f"Train by BaseClient's run_epochs, and list the calls in run_epochs_calls, {_OR_CLIENT}",
    ),
    Conflict((Need.OWN_BATCHES,), _SAMPLE, "DP-SGD draws the batches", f"Remove that hook, {_OR_CLIENT}"),
    Conflict((Need.RAW_DATA,), _SAMPLE, "DP-SGD does not cover that", f"{_ONLY_LOGS}, {_OR_CLIENT}"),
    Conflict((Need.CARRIED_BATCHES, Need.NOISY_FIGURES), _SAMPLE, "DP-SGD does not cover that", _OTHER),
    Conflict(
        (
            *(Setting.ADAPTIVE_CLIPPING, Setting.TASK_WEIGHTING, Setting.ACCUMULATION, Setting.CUSTOM_RATE),
            Setting.SPECIAL_OPTIMIZER,
        ),
        _SAMPLE,
        "DP-SGD gives one dense, noisy gradient a step, and no loss",
        "Unset it",
    ),
    Conflict(
        (Setting.BATCH_NORM,),
        _SAMPLE,
        "BatchNorm mixes a batch's samples",
        "Use GroupNorm or LayerNorm (model_args.norm=group)",
    ),
    # Asynchronous rounds.
    Conflict(
        (Need.OWN_SELECTION, Need.OWN_DISTRIBUTION, Need.OWN_DOWNLOAD),
        _ASYNCHRONOUS,
        "each client starts alone, and no cohort does",
        "Leave that hook out, or use a synchronous algorithm",
    ),
    Conflict(
        (Need.SINGLE_UPLOADS, Need.GROUPS, Need.SAME_VERSION),
        _ASYNCHRONOUS,
        "the clients that are under way have models of different versions",
        "Leave it out, or use a synchronous algorithm",
    ),
    Conflict((Need.WRITES_CLIENTS,), _ASYNCHRONOUS, "the client may be training", "Send the value in broadcast"),
    Conflict((Need.HONEST_UPDATES,), _ASYNCHRONOUS, "no round waits for them", _ALONE),
    Conflict(
        (Setting.DEADLINE, Setting.OVER_SELECTION),
        _ASYNCHRONOUS,
        "no round waits, so none has a deadline or spare clients",
        "Unset it, or use a synchronous algorithm",
    ),
    # Real sites.
    Conflict(_ASYNCHRONOUS, _SITES, "it needs the simulator's clock", "Use a synchronous algorithm"),
    Conflict((Setting.CLOCK,), _SITES, "it needs the simulator", "Leave it out; server.turn_timeout limits real time"),
    Conflict((Need.ALL_DATA, Need.SERVER_DATA), _SITES, "it needs the simulator, as this server has no data", _OTHER),
    Conflict((Need.HONEST_UPDATES,), _SITES, "it needs the simulator, as a site sees no other's update", _ALONE),
    Conflict(
        (Need.READS_CLIENTS, Need.WRITES_CLIENTS),
        _SITES,
        "it needs the simulator, as a client's state stays at its site",
        "Let clients send values in extras or track them, and send them values in broadcast",
    ),
    Conflict(
        (Setting.UNSEEN_CLIENTS,),
        (*_SITES, Setting.MASKS),
        "a site that takes no part is no member of the run",
        "Leave that site out, and let it run `easyfl-ext evaluate RUN_DIR --table FILE` on its own rows",
    ),
    # Secure aggregation.
    Conflict(
        (
            *(Need.SINGLE_UPLOADS, Need.GROUPS, Need.QUESTIONS, Need.READS_CLIENTS, Need.HONEST_UPDATES),
            *(Need.OWN_NOISE, *_RULE, *_CLIPPING, *_CLIENT, Setting.CODEC, Setting.FIGURES_BY_CLIENT),
        ),
        (Setting.MASKS,),
        "that takes each client's part by itself, and the server gets only the sum",
        f"Leave it out, or {_UNMASKED}",
    ),
    Conflict(
        (
            *(Setting.SOME_CLIENTS, Setting.LATE_SITES, Setting.CLOCK),
            *(Need.OWN_SELECTION, Need.OWN_DISTRIBUTION, Need.ASYNCHRONY),
        ),
        (Setting.MASKS,),
        "a sum with a client and one without it would give that client away",
        f"Let every client take part in every round, or {_UNMASKED}",
    ),
    Conflict(
        (Setting.FEW_CLIENTS,),
        (Setting.MASKS,),
        "of two, each would learn the other's part",
        f"Find a third, or {_UNMASKED}",
    ),
    # Defences, codecs and attacks.
    Conflict(
        (Need.OWN_MEAN,),
        (*_RULE, *_CLIPPING),
        "that bypasses the defence",
        "Let the hook call super() or aggregate, and declare needs = {Need.SINGLE_UPLOADS}. Or unset the defence",
        since=3,
    ),
    Conflict((Need.PLAIN_MEAN,), _RULE, "it works through its weights, which such a rule ignores", "Unset the rule"),
    Conflict((Need.UNCLIPPED_UPLOADS,), (*_RULE, *_CLIPPING), "that would undo the defence", "Unset the defence"),
    Conflict((Need.SINGLE_ARRIVALS,), _RULE, "the rule compares updates, and a step has one", "Use fedbuff or fedavg"),
    Conflict((Need.PEERS,), (Setting.CODEC,), "a neighbour lacks the model that an update starts from", "Unset it"),
    Conflict((Need.MODEL_PER_CLIENT,), _RULE, "the rule compares updates of one model", "Use server.clip_norm"),
    Conflict((Need.NARROW_MODELS,), _RULE, "the rule compares updates of one shape", "Use server.clip_norm"),
    Conflict(
        (*_RULE, *_CLIPPING, Setting.CODEC, Setting.UPDATE_ATTACK, *_PRIVATE),
        (Need.NO_UPDATES,),
        "it would have no effect on what is sent",
        "Unset it",
    ),
    Conflict((Need.HONEST_UPDATES,), (Need.SINGLE_ARRIVALS,), "a step has no other update", _ALONE),
    Conflict((Need.HONEST_UPDATES,), (Need.GROUPS,), "the attack needs whole models of one kind", _ALONE),
    # Statistics from sums.
    Conflict(
        (
            *(Setting.SOME_CLIENTS, Setting.LATE_SITES, Setting.CLOCK, Setting.ATTACK),
            *(Need.OWN_SELECTION, Need.OWN_DISTRIBUTION, Need.ASYNCHRONY),
        ),
        (Need.EXACT_SUMS,),
        "the result would not be that of the pooled rows",
        "Leave it out",
    ),
    Conflict((Setting.STOP_SECONDS, Setting.STOP_ON_FIGURE), (Need.EXACT_SUMS,), "it stops by itself", "Unset it"),
    Conflict(
        (
            *(Need.ONE_GLOBAL_MODEL, Need.SEVERAL_MODELS, Need.GROUPS, Need.SINGLE_UPLOADS, Need.POOLED_CLIENTS),
            *(Need.PERSONAL_MODELS, Setting.LOCAL_PARTS),
        ),
        (Need.EXACT_SUMS,),
        "its one model follows from the clients' sums alone",
        _OTHER,
    ),
    # Algorithms and mixins.
    Conflict((Need.SINGLE_UPLOADS,), (Need.GROUPS,), "a group's uploads are summed as they arrive", _OTHER),
    Conflict(
        (Need.ONE_GLOBAL_MODEL,), (Need.SEVERAL_MODELS,), "it would step the wrong one", "Use one of the two", since=3
    ),
    Conflict(
        (Need.ONE_GLOBAL_MODEL, Need.OWN_DOWNLOAD, Need.SEVERAL_MODELS, Need.NARROW_MODELS, Need.SPLIT_MODEL),
        (Need.MODEL_PER_CLIENT,),
        "each client's model takes the place of that one",
        "Use one of the two",
    ),
    Conflict((Need.POOLED_CLIENTS,), (Need.MODEL_PER_CLIENT,), "no client is left to get one", _OTHER),
    Conflict((Need.FIXED_ARCHITECTURE,), (Need.SPLIT_MODEL,), "the groups are models of their own", _OTHER, since=3),
    Conflict((Need.POOLED_CLIENTS,), (Need.SEVERAL_MODELS,), "no client is left to choose a model", _OTHER, since=3),
    Conflict((Need.FULL_WIDTH,), (Need.NARROW_MODELS,), "a narrow client lacks that shape", _OTHER),
    Conflict((Need.KEPT_WEIGHTS,), (Need.CHANGING_WIDTHS,), "those have its last width", "Keep each client's width"),
    Conflict((Setting.LOCAL_PARTS,), (Need.WHOLE_MODELS,), "the uploads would be no whole models", _OTHER),
    Conflict((Need.PERSONAL_MODELS,), (Need.NARROW_MODELS,), "a narrow client's own do not fit the whole", _OTHER),
    Conflict((Need.POOLED_CLIENTS,), (Need.OWN_NOISE,), "its noise is set for each client's own data", _OTHER, since=3),
    Conflict((Need.QUESTIONS,), (Need.OWN_NOISE,), "what the clients tell has no noise", _OTHER),
    Conflict((Setting.ACCUMULATION,), (Need.OWN_NOISE,), "its own sample rate sets its batches", "Unset it", since=3),
)


@dataclass(frozen=True)
class Combination:
    """All that a run has, each with the class, the hook or the key that brings it."""

    traits: Mapping[Trait, str] = field(default_factory=dict)

    def conflicts(self) -> list[str]:
        """A sentence for each conflict."""
        return [sentence for subject, who in self.traits.items() for sentence in self._against(subject, who)]

    def allows(self, need: Need) -> bool:
        return not any(self._against(need, ""))

    def require(self, need: Need, who: str) -> None:
        """For a need that nobody has declared, where it is used."""
        refuse(self._against(need, who))

    def _against(self, subject: Trait, who: str) -> Iterator[str]:
        for row in _BY_SUBJECT.get(subject, ()):
            other = next((other for other in row.others if other in self.traits), None)
            if other is not None and not predates(row.since):
                first = _described(subject, who) + "," * isinstance(subject, Need)
                yield f"{first} cannot go with {_described(other, self.traits[other])}: {row.reason}. {row.fix}."


_BY_SUBJECT = {trait: [row for row in CONFLICTS if trait in row.subjects] for trait in (*Need, *Setting)}


def _described(trait: Trait, who: str) -> str:
    return f"{who}, which {trait.value}" if isinstance(trait, Need) else who or trait.value


def in_use(settings: Mapping[Setting, object]) -> dict[Trait, str]:
    """The settings whose value is true. A text says which key it is, where the setting's own does not."""
    return {setting: value if isinstance(value, str) else "" for setting, value in settings.items() if value}


class Conflicts(ConfigError):
    """Every reason for which a run is refused."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return f"This run has {len(self.args)} problems:" + "".join(f"\n- {problem}" for problem in self.args)


def refuse(problems: Iterable[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    if found := list(dict.fromkeys(problems)):
        raise Conflicts(*found)


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """A check whose refusal joins `problems`, so that the next check runs too."""
    try:
        yield
    except ConfigError as error:
        problems += problems_in(error)


def problems_in(error: Exception) -> list[str]:
    if isinstance(error, Conflicts):
        return list(error.args)
    return [str(error)] if isinstance(error, EasyFLError) else []
