"""The section `privacy`: refuses whatever would void the guarantee, fills in the rest, and calibrates the noise."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from omegaconf import DictConfig

from easyfl_ext.client.base import BaseClient
from easyfl_ext.config.resolve import as_tree, privacy_unit
from easyfl_ext.config.settings import Settings, as_settings
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in, names_by_class, overrides
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.privacy import dpsgd, guarantee, trials
from easyfl_ext.privacy.accounting import Budget, least_noise
from easyfl_ext.privacy.gate import KEY, Gate
from easyfl_ext.privacy.gaussian import GaussianRound
from easyfl_ext.privacy.rounds import ClientPrivateRounds, PrivateRounds, SamplePrivateRounds
from easyfl_ext.seeding import seeded
from easyfl_ext.server.aggregation import Rule
from easyfl_ext.server.base import BaseServer
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.training import task_weighting
from easyfl_ext.version import predates
from easyfl_ext.weights import Layout, ModelCopier, has_batch_norm

logger = logging.getLogger(__name__)
#: So that an epsilon is within 1% of the truth.
SLACK = 0.005
FIRST_ADAPTIVE_NORM = 0.1
#: How many samples the model is tried on, and at most how many the loss.
TRIAL_SAMPLES, LOSS_SAMPLES = 4, 32
#: By default, this share of clients is never selected more often than its budget allows.
WITHIN_TURNS = 0.99
OUTSIDE = "any other figure (such as train/loss and bytes/up), personal models, or the run folder's other files"
OR_SAMPLE = "or set privacy.unit=sample"


def prepare(plan: RunPlan) -> None:
    """Complete `plan` and its config for a private run, or refuse it with the reason."""
    conf = plan.conf
    if not (unit := privacy_unit(conf)):
        return
    if conf.privacy.clip_norm is None:
        if conf.privacy.clip_quantile is None:
            raise ConfigError(
                f"privacy.epsilon needs privacy.clip_norm, the norm to which each {unit}'s "
                + (
                    "gradient is cut."
                    if unit == "sample"
                    else "update is cut. Or let it adapt: privacy.clip_quantile=0.5"
                )
            )
        conf.privacy.clip_norm = FIRST_ADAPTIVE_NORM
    _check_config(plan)
    (_prepare_client_unit if unit == "client" else _prepare_sample_unit)(plan)
    _check_server_reads(plan)
    _announce(schedule(plan))


def schedule(plan: RunPlan) -> PrivateRounds:
    """The rounds of a prepared run."""
    conf, options = plan.conf, as_settings(as_tree(plan.conf.privacy))
    if options.unit == "client":
        rate, steps = plan.cohort / len(plan.data.train.users), conf.server.rounds
    else:
        rate = options.sample_rate
        steps = options.turns * dpsgd.steps_a_turn(plan.client_class, plan.client_conf)
    budget = Budget(options.epsilon or math.inf, options.delta, rate, steps, SLACK)
    multiplier = least_noise(budget) if options.epsilon else 0.0
    covered = ["the global model", "privacy/*", *(f"{split}/*" for split in _public_splits(plan))]
    given = {"the preprocessing's statistics": _is_fitted(plan), "the weights of init_from": conf.init_from}
    outside = ", ".join([*filter(given.get, given), OUTSIDE])
    claims = {"guarantee": _verdict(options), "covered": covered, "outside": outside}
    if options.unit == "sample":
        return SamplePrivateRounds(options, conf.server.rounds, budget, multiplier, claims)
    has_figures = bool(overrides(plan.server_class, BaseServer, "figures_acted_on"))
    covered += ["the figures that the server acts on"] * has_figures
    GaussianRound(options, multiplier, plan.cohort).update_share(has_figures)
    return ClientPrivateRounds(options, conf.server.rounds, budget, multiplier, claims, plan.cohort)


def check_resume(before: DictConfig, after: DictConfig) -> None:
    if Gate.of(as_tree(after)).is_closed and not Gate.of(as_tree(before)).is_closed:
        raise ConfigError(f"{KEY} cannot be turned off on resume: the run's files hold raw figures already.")
    if privacy_unit(before) and before.privacy.epsilon is not None:
        guarantee.check_resume(before, after, "privacy", "data", "execution.batched")


def _verdict(options: Settings) -> str:
    if options.epsilon is None:
        return "none, as there is no noise without privacy.epsilon"
    return guarantee.HOLDS if options.noise_seed is None else "void for whoever knows privacy.noise_seed"


def _announce(rounds: PrivateRounds) -> None:
    options, budget = rounds.options, rounds.budget
    if options.epsilon is not None:
        logger.info(
            "Privacy: noise multiplier %.4g gives epsilon %g at delta %g for each %s, over %d steps at rate %.4g.",
            *(rounds.noise_multiplier, budget.epsilon, budget.delta, options.unit, budget.steps, budget.sample_rate),
        )
    if rounds.claims["guarantee"] != guarantee.HOLDS:
        logger.warning("The privacy guarantee is %s.", rounds.claims["guarantee"])


def _refuse(problem: str, fix: str) -> ConfigError:
    return ConfigError(f"This run cannot be private: {problem}. {fix}.")


# Under either unit.


def _public_splits(plan: RunPlan) -> list[str]:
    """The held-out sets on which the server evaluates the global model alone, and which hold no client's data."""
    data, model = plan.data, plan.model
    if overrides(plan.client_class, BaseClient, "personalize") or plan.client_class.local_keys(model, plan.client_conf):
        return []
    splits = {"test": data.test if plan.conf.test_mode == "test_in_server" else None, "val": data.val}
    return [name for name, split in splits.items() if split is not None and not len(split.users)]


def _is_fitted(plan: RunPlan) -> bool:
    return plan.data.is_fitted or not is_built_in(plan.server_class.arrange_data)


def _check_config(plan: RunPlan) -> None:
    conf, stop = plan.conf, plan.conf.stop
    options, train = conf.privacy, plan.data.train
    units = len(train.users) if options.unit == "client" else train.size(None)
    if options.epsilon is not None and options.delta * units >= 1 and not predates(3):
        raise _refuse(
            f"a delta of {options.delta:g} would allow one of the {units:,} {options.unit}s to be given away whole",
            f"Set privacy.delta well below {1 / units:.2g}",
        )
    if _is_fitted(plan) and not conf.privacy.public_statistics:
        raise _refuse(
            "the data's preprocessing takes statistics from the clients' rows without noise",
            "If they are public anyway, set privacy.public_statistics=true. Else register data that you have encoded",
        )
    if any(parameter.is_complex() for parameter in plan.model.parameters()):
        raise _refuse("the model has complex parameters", "Hold their real and imaginary parts as real ones")
    if stop.seconds is not None:
        raise _refuse("the time that rounds take tells of the clients", "Unset stop.seconds")
    if conf.server.turn_timeout is not None and conf.server.on_client_error == "skip":
        raise _refuse("a resume could not replay which turns ran out of time", "Unset server.turn_timeout")
    watched = stop.metric.partition("/")[0] or ("test" if plan.data.val is None else "val")
    if (stop.target is not None or stop.patience is not None) and watched not in _public_splits(plan):
        raise _refuse(
            "it would stop on a figure of the clients' data, which has no noise",
            "Unset stop.target and stop.patience, or watch a held-out set that belongs to no client",
        )


def _check_server_reads(plan: RunPlan) -> None:
    """A server is trusted, but code that was not written for privacy may well act on something without noise."""
    cls, data = plan.server_class, plan.data
    unnoised = {"round_metrics", "test_in_client", "ask_clients", "_cohort", "_federation"}
    if plan.conf.privacy.unit == "sample":
        unnoised.add("client_sums")
    if any(split is not None and len(split.users) for split in (data.test, data.val)):
        unnoised |= {"test_in_server", "test_data", "val_data"}
    if "test" not in _public_splits(plan):
        unnoised.add("track_test_results")
    for own, names in names_by_class(cls, BaseServer).items():
        if (read := sorted(names & unnoised)) and not vars(own).get("only_logs"):
            raise _refuse(
                f"{own.__name__} uses {read[0]}, which has no noise",
                "If it only logs what it finds there, set only_logs = True on that class",
            )


def _check_hooks(cls: type, base: type, hooks: tuple[str, ...], reason: str, fix: str) -> None:
    if own := overrides(cls, base, *hooks):
        raise _refuse(f"{cls.__name__} has its own {own[0]}, {reason}", fix)


# With the client as the unit.


def _prepare_client_unit(plan: RunPlan) -> None:
    conf, server = plan.conf, plan.conf.server
    if Rule.of(conf).holds_updates:
        key = "server.aggregation_strategy" if server.mixing == "none" else "server.mixing"
        raise _refuse(f"the noise is set for a plain sum, which {key} replaces", f"Unset it, {OR_SAMPLE}")
    if plan.adversary and plan.adversary.attack.uses("collude"):
        raise _refuse(
            f"under {conf.attack.type} hostile clients wait for the honest updates, so one client could move several",
            f"Use an attack in which each acts alone (a backdoor does with attack.args.boost), {OR_SAMPLE}",
        )
    if not server.random_selection:
        raise _refuse("its clients must be sampled at random", "Unset server.random_selection")
    for key in ("sample_rate", "turns"):
        if conf.privacy[key] is not None:
            raise ConfigError(f"privacy.{key} is for privacy.unit=sample. Here server.clients_per_round sets the rate.")
    _check_uploads(plan)
    _check_aggregation(plan.server_class)
    if conf.privacy.clip_quantile is not None and conf.privacy.count_noise is None:
        conf.privacy.count_noise = plan.cohort / 20
    server.aggregation_strategy = "equal"
    logger.info(
        "Each client joins a round at random, %d of them on average (server.clients_per_round). They weigh equally.",
        plan.cohort,
    )


def _check_uploads(plan: RunPlan) -> None:
    model, cls = plan.model, plan.client_class
    for own, names in names_by_class(cls, BaseClient).items():
        if "extras" in names:
            raise _refuse(f"{own.__name__} sends extras, which have no noise", f"Use another algorithm, {OR_SAMPLE}")
        # The built-in clients that get this far set it to 1.
        if "aggregation_weight" in names and not is_built_in(own) and plan.conf.server.aggregation_strategy != "equal":
            raise _refuse(
                f"{own.__name__} uses aggregation_weight, but the noise is set for clients that weigh equally",
                f"To accept equal weights set server.aggregation_strategy=equal, {OR_SAMPLE}",
            )
    sent = Layout.of(model, cls.local_keys(model, plan.client_conf)).buffers
    statistics = next((name for name in sent if name.rpartition(".")[2] == "running_mean"), None)
    if statistics and plan.conf.server.aggregation_content == "all":
        raise _refuse(
            f"BatchNorm's statistics ('{statistics}') would leave the clients without noise",
            "Use GroupNorm or LayerNorm (model_args.norm=group), or algorithm=fedbn, which keeps them at each client",
        )
    if sent and plan.conf.server.aggregation_content == "all":
        for name in filter(sent.__contains__, _changed_by_forward(plan)):
            raise _refuse(
                f"training changes the buffer '{name}', which would leave the clients without noise",
                "List it in the client's local_keys, or set server.aggregation_content=parameters to leave it as it is",
            )


def _check_aggregation(cls: type[BaseServer]) -> None:
    sampling, uploads = "but the accountant counts on a secret Poisson sample", "which sees uploads before the noise"
    _check_hooks(cls, BaseServer, ("selection",), sampling, f"Remove it, {OR_SAMPLE}")
    _check_hooks(cls, BaseServer, ("distribution_to_train",), sampling, "Remove it")
    fix = f"Use a server whose mathematics is all in apply_update, {OR_SAMPLE}"
    _check_hooks(cls, BaseServer, ("aggregation", "aggregate", "decompression"), uploads, fix)
    if cls.keep_uploads:
        raise _refuse(f"{cls.__name__} sets keep_uploads, {uploads}", fix)
    for own, names in names_by_class(cls, BaseServer).items():
        if read := sorted(names & {"selected_clients", "get_client_uploads"}):
            raise _refuse(
                f"{own.__name__} uses {read[0]}, but who took part, and how many, must stay secret",
                f"Use a server that needs only the mean, {OR_SAMPLE}",
            )
        if "client_sums" in names and not overrides(cls, BaseServer, "figures_acted_on"):
            raise _refuse(
                f"{own.__name__} uses client_sums", "List the tags in figures_acted_on, so that they get noise"
            )


# With the sample as the unit.


def _prepare_sample_unit(plan: RunPlan) -> None:
    conf, options, train = plan.conf, plan.conf.privacy, plan.data.train
    _check_training(plan)
    plan_turns(conf, plan.server_class, len(train.users), train.size(None))
    if not dpsgd.steps_a_turn(plan.client_class, plan.client_conf):
        raise ConfigError("The clients take no step, so there is nothing for privacy.unit=sample to do.")
    for name in _changed_by_forward(plan):
        raise _refuse(
            f"the model's forward changes '{name}', which would hold samples' data without noise",
            "Make a change that needs no data in the client's post_step, or set privacy.unit=client",
        )
    if not options.loss_per_sample and _couples_samples(plan):
        raise _refuse(
            "the loss or the model couples a batch's samples, as Cox's loss, a contrastive one or a mean by class "
            "weights does, but DP-SGD takes each sample's gradient alone",
            "Use a plain mean of a term for each sample, or privacy.unit=client. "
            "If the loss is right on one sample, set privacy.loss_per_sample=true",
        )
    # Each real site tries for itself.
    if plan.sites is None and options.vectorized and (obstacle := _opacus_obstacle(plan)):
        options.vectorized = False
        logger.info("Samples' gradients are found one by one (privacy.vectorized): %s.", obstacle)
    plan.client_class = dpsgd.with_dp_sgd(plan.client_class)


def plan_turns(conf: DictConfig, server_class: type[BaseServer], clients: int, samples: int) -> None:
    """Fill in `privacy.sample_rate` and `privacy.turns`."""
    options = conf.privacy
    if options.sample_rate is None:
        options.sample_rate = 1 / math.ceil(max(samples, 1) / clients / conf.client.batch_size)
        logger.info(
            "A step takes each sample with probability %.4g (privacy.sample_rate), which gives a client of the mean "
            "size about client.batch_size.",
            options.sample_rate,
        )
    if options.turns is None:
        options.turns = _likely_turns(conf.server, server_class, clients)
        logger.info("Each client's budget is spread over %d turns (privacy.turns).", options.turns)


def check_steps(client: Settings) -> None:
    """Refuse a client's config under which a step would be more than DP-SGD's."""
    unfit = {
        "privacy.clip_quantile": client.privacy.clip_quantile is not None,
        "client.task_weighting": str(client.task_weighting) in task_weighting.METHODS,
        "client.virtual_batch_multiplier": client.virtual_batch_multiplier > 1,
        "client.optimizer.lr_type=custom": client.optimizer.lr_type == "custom",
        "client.optimizer.type": client.optimizer.type in ("LBFGS", "SparseAdam"),
    }
    for key in filter(unfit.get, unfit):
        raise _refuse(
            f"DP-SGD gives one dense, noisy gradient a step and no loss, which does not suit {key}", "Unset it"
        )


def _check_training(plan: RunPlan) -> None:
    cls = plan.client_class
    check_steps(plan.client_conf)
    if has_batch_norm(plan.model):
        raise _refuse("BatchNorm mixes a batch's samples", "Use GroupNorm or LayerNorm (model_args.norm=group)")
    or_client = "or set privacy.unit=client"
    for own, names in names_by_class(cls, BaseClient).items():
        if ("train" in vars(own) and "run_epochs_calls" not in vars(own)) or "run_epochs" in vars(own):
            raise _refuse(
                f"{own.__name__} trains in a way of its own, which DP-SGD cannot account for",
                f"Train by BaseClient's run_epochs, and list the calls in run_epochs_calls, {or_client}",
            )
        reads = {"train_data", "train_loader", "load_loader", "test_data", "test_loader", "train_loss", "run_epochs"}
        reads |= set() if predates(3) else {"training_loss"}
        reads -= {"run_epochs", "train_loss"} if "run_epochs_calls" in vars(own) else set()
        if not is_built_in(own) and (read := sorted(names & reads)) and not vars(own).get("only_logs"):
            raise _refuse(
                f"{own.__name__} uses {read[0]}, which DP-SGD does not cover",
                f"If it only logs what it finds there, set only_logs = True on that class, {or_client}",
            )
    own_batches = "but DP-SGD draws its own batches"
    _check_hooks(cls, BaseClient, ("load_loader",), own_batches, f"Remove it, {or_client}")
    _check_hooks(type(plan.data.train), FederatedDataset, ("loader",), own_batches, f"Remove it, {or_client}")
    hooks = ("distribution_to_train", "figures_acted_on")
    _check_hooks(plan.server_class, BaseServer, hooks, "which DP-SGD does not cover", "Remove it")


def _likely_turns(server: DictConfig, server_class: type[BaseServer], clients: int) -> int:
    from scipy.stats import binom

    if not server.random_selection or overrides(server_class, BaseServer, "selection"):
        return server.rounds
    return max(1, int(binom.ppf(WITHIN_TURNS, server.rounds, min(1, server.clients_per_round / clients))))


# Trials on a few samples.


@contextmanager
def _trial(
    plan: RunPlan, samples: int, cls: type[BaseClient] = BaseClient, objective: Objective | None = None
) -> Iterator[tuple[BaseClient, torch.Tensor]]:
    """A client with a copy of the model, and rows from all over its data."""
    train, objective = plan.data.train, objective or plan.objective
    cid = max(itertools.islice(train.users, 100), key=lambda cid: min(train.size(cid), samples))
    size = train.size(cid)
    with TurnScope((), objective=objective).entered(), seeded(plan.conf.seed, "trial"):
        client = cls(cid, plan.client_conf, train, train, "cpu")
        client.model = ModelCopier(plan.model).copy().train()
        yield client, torch.linspace(0, size - 1, min(size, samples), dtype=torch.float64).long()


def _can_try(plan: RunPlan) -> bool:
    """A deployed server has no samples, and a run that an earlier release began must go on."""
    return plan.sites is None and not predates(3)


def _changed_by_forward(plan: RunPlan) -> list[str]:
    # A user's own loop may call the model in another way. What it changes is kept from the global model all the same.
    if _can_try(plan):
        with suppress(Exception), _trial(plan, TRIAL_SAMPLES) as trial:
            return trials.changed_by_forward(*trial)
    return []


def _couples_samples(plan: RunPlan) -> bool:
    cls, objective, samples = (
        plan.client_class,
        plan.objective,
        min(plan.conf.client.batch_size, LOSS_SAMPLES),
    )
    if not _can_try(plan):
        return False
    if not (is_built_in(cls.compute_loss) and is_built_in(cls.load_loss_fn)):
        # It may need what only a turn has. Then the tasks' losses are tried in its place.
        with suppress(Exception), _trial(plan, samples, cls) as (client, rows):
            if is_built_in(cls.compute_loss):  # An algorithm's own, such as FedSAM's, is meant for single samples.
                vars(client)["compute_loss"] = partial(BaseClient.compute_loss, client)
            return trials.couples_samples(client, rows, has_several_tasks=objective.is_multi_task)
    names = [name for name, task in objective.tasks.items() if not is_built_in(task.loss)]
    for name in names or ([] if is_built_in(type(plan.model)) else list(objective.tasks)[:1]):
        alone = replace(objective, tasks={name: objective.tasks[name]})
        with suppress(Exception), _trial(plan, samples, objective=alone) as trial:
            if trials.couples_samples(*trial):
                return True
    return False


def _opacus_obstacle(plan: RunPlan) -> str | None:
    if overrides(plan.client_class, BaseClient, "compute_loss"):
        return f"{plan.client_class.__name__} has its own compute_loss"
    if plan.conf.execution.mixed_precision:
        return "execution.mixed_precision is on"
    if plan.objective.takes_model_loss:
        return "the model gives one loss for its whole batch"
    with _trial(plan, TRIAL_SAMPLES) as (client, rows):
        if client.train_data.samples(client.cid).is_ragged:
            return "a batch's padding might let one sample change the others' gradients"
        if len(rows) < 2:
            return "the clients have too few samples"
        # The first rows, as a stored run was tried on.
        return trials.opacus_obstacle(client, torch.arange(len(rows)))
