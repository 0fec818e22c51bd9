"""From a config to a plan that can run, or to one error with every reason why it cannot."""

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.attacks.feature import HostileClients
from easyfl_ext.clock.feature import SimulatedTime
from easyfl_ext.conflicts import Combination, Trait, noting, problems_in, refuse
from easyfl_ext.coordinator import placement
from easyfl_ext.coordinator.scoreboard import check_budgets, check_direction
from easyfl_ext.coordinator.unseen import UnseenClients
from easyfl_ext.planning import choices, traits
from easyfl_ext.planning.building import announce, build_plan
from easyfl_ext.planning.choices import class_in_use
from easyfl_ext.planning.defence import check_defence
from easyfl_ext.planning.plan import Feature, RunPlan
from easyfl_ext.planning.site_part import SitePart
from easyfl_ext.privacy.by_client import ClientPrivacy
from easyfl_ext.privacy.by_sample import SamplePrivacy
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.sums.feature import SecureAggregation
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.transforms.codecs import make_codec

#: In the order in which their hooks run.
FEATURES: tuple[type[Feature], ...] = (
    HostileClients,
    ClientPrivacy,
    SamplePrivacy,
    SimulatedTime,
    SecureAggregation,
    UnseenClients,
)


def prepare(
    conf: DictConfig, folder: RunFolder | None = None, share: SitePart | None = None, is_thorough: bool = False
) -> RunPlan:
    """Everything that can be refused before training starts.

    A real site gives its `share`, or its `folder` has it. What the config alone shows is refused without waiting for
    the data, unless the check `is_thorough`.
    """
    # A stored run goes on whatever else is registered, and with the keys that it began with.
    problems = [*problems_of(conf), *(choices.problems(conf) if folder is None else ())]
    if problems and not is_thorough:
        refuse(problems)
    try:
        plan = _built(conf, folder, share)
    except Exception as error:
        # They go before any other error, which may well follow from them.
        if problems:
            refuse([*problems, *problems_in(error)])
        raise
    refuse(problems)
    return plan


def _built(conf: DictConfig, folder: RunFolder | None, share: SitePart | None) -> RunPlan:
    conf.device = device = placement.resolve_run_device(conf)
    share = SitePart.stored_in(folder.read_json(folder.manifest)) if folder else share
    # One thread, so that generated data and initial weights do not depend on the machine's cores.
    with repeatable(1, device), preserved_streams():
        plan = build_plan(conf, folder.partition if folder and folder.partition.exists() else None, share)
        if share is None:
            announce(plan)
        if folder is None:
            plan.start()
        complete(plan, folder)
    return plan


def problems_of(conf: DictConfig, is_at_sites: bool = False) -> list[str]:
    """All that is wrong with a config, as far as it shows without data."""
    problems = [] if is_at_sites else list(placement.problems(conf))
    with noting(problems):
        make_codec(conf.compression.upload, conf.compression.ratio)
        client_class, server_class = class_in_use(registry.clients, conf), class_in_use(registry.servers, conf)
        problems += Combination(_traits(conf, client_class, server_class, is_at_sites)[0]).conflicts()
    return problems


def refuse_at_sites(conf: DictConfig) -> None:
    """Before any site is asked."""
    refuse(problems_of(conf, is_at_sites=True))


def against_masks(conf: DictConfig, sites: int) -> list[str]:
    """Why so many real sites cannot mask what they send in this run."""
    masks, classes = SecureAggregation(conf), choices.choose_classes(conf)
    return Combination(_traits(conf, *classes, True)[0] | masks.traits() | masks.traits_of_roster(sites)).conflicts()


def complete(plan: RunPlan, folder: RunFolder | None) -> None:
    """Refuse what the data or the model shows, and let the features fill in the rest. A new run has no `folder`."""
    conf = plan.conf
    found, plan.features = _traits(conf, plan.client_class, plan.server_class, plan.sites is not None)
    found |= traits.of_plan(plan)
    for feature in plan.features:
        found |= feature.traits_of_plan(plan)
    plan.combination = Combination(found)
    problems = plan.combination.conflicts()
    with noting(problems):
        check_budgets(conf.stop, plan.data.val is not None)
        check_direction(conf.stop, plan.objective.directions, folder.read_config().get("stop") if folder else None)
    with noting(problems):
        check_defence(plan)
    refuse(problems)
    for feature in plan.features:
        with noting(problems):
            feature.prepare(plan, is_new=folder is None)
    refuse(problems)
    placement.resolve_execution(plan)


def _traits(
    conf: DictConfig, client_class: type, server_class: type, is_at_sites: bool
) -> tuple[dict[Trait, str], list[Feature]]:
    features = [feature(conf) for feature in FEATURES if feature.is_on(conf, server_class)]
    found = traits.of_config(conf, client_class, server_class, is_at_sites)
    for feature in features:
        found |= feature.traits()
    return found, features
