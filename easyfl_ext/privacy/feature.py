"""How the section `privacy` joins a run under either unit: its checks, its noise level and its account."""

import logging
import math
from fnmatch import fnmatchcase

from omegaconf import DictConfig

from easyfl_ext.config.resolve import as_tree, privacy_unit
from easyfl_ext.config.settings import as_settings
from easyfl_ext.conflicts import Setting, Trait, in_use
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.planning.plan import Feature, RunPlan
from easyfl_ext.privacy import guarantee
from easyfl_ext.privacy.accounting import Budget, close_epsilon, least_noise
from easyfl_ext.privacy.streams import key_of_seed
from easyfl_ext.server.base import BaseServer, personalizes
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
#: So that an epsilon is within 1% of the truth.
SLACK = 0.005
FIRST_ADAPTIVE_NORM = 0.1
#: An answer takes the accountant longer than many a round, so a run asks only this often.
MOST_READINGS = 10
OUTSIDE = "any other figure (such as train/loss and bytes/up), personal models, or the run folder's other files"


def refusal(problem: str, fix: str) -> ConfigError:
    return ConfigError(f"This run cannot be private: {problem}. {fix}.")


class Privacy(Feature):
    """What is kept from round to round, such as the `steps` spent, is in the run's `schedule_state`."""

    unit: str
    #: How neighbouring data sets differ.
    relation: str

    @classmethod
    def is_on(cls, conf: DictConfig, server_class: type[BaseServer]) -> bool:
        return privacy_unit(conf) == cls.unit

    def traits(self) -> dict[Trait, str]:
        options = self.conf.privacy
        return in_use(
            {
                Setting.PRIVATE_STATISTICS: not options.public_statistics,
                Setting.ADAPTIVE_CLIPPING: options.clip_quantile is not None,
            }
        )

    def traits_of_plan(self, plan: RunPlan) -> dict[Trait, str]:
        data, stop, public = plan.data, self.conf.stop, _public_splits(plan)
        watched = stop.metric.partition("/")[0] or ("test" if data.val is None else "val")
        is_watching = stop.target is not None or stop.patience is not None
        return in_use(
            {
                Setting.PRIVATE_TESTS: "test" not in public,
                Setting.PRIVATE_HELD_OUT: any(
                    split is not None and len(split.users) for split in (data.test, data.val)
                ),
                Setting.STOP_ON_CLIENTS: is_watching and watched not in public,
            }
        )

    def prepare(self, plan: RunPlan, is_new: bool) -> None:
        super().prepare(plan, is_new)
        self._check()
        rate, steps = self.prepare_unit()
        self.options = options = as_settings(as_tree(self.conf.privacy))
        #: Its epsilon is infinite for a run without noise.
        self.budget = Budget(options.epsilon or math.inf, options.delta, rate, steps, SLACK)
        self.noise_multiplier = least_noise(self.budget) if options.epsilon else 0.0
        self.covered = ["the global model", "privacy/*", *(f"{split}/*" for split in _public_splits(plan))]
        if options.epsilon is not None:
            logger.info("%s.", self.outline())
        if self._verdict() != guarantee.HOLDS:
            logger.warning("The privacy guarantee is %s.", self._verdict())

    def prepare_unit(self) -> tuple[float, int]:
        """The unit's own checks and defaults. Returns the sample rate and the most steps, for the accountant."""
        raise NotImplementedError

    def outline(self) -> str:
        if self.options.epsilon is None:
            return f"Privacy: {self._verdict()}"
        budget = self.budget
        return (
            f"Privacy: noise multiplier {self.noise_multiplier:.4g} gives epsilon {budget.epsilon:g} at delta "
            f"{budget.delta:g} for each {self.unit}, over {budget.steps} steps at rate {budget.sample_rate:.4g}"
        )

    def check_resume(self, before: DictConfig) -> None:
        if before.privacy.epsilon is not None:
            guarantee.check_resume(before, self.conf, "privacy", "data", "execution.batched", "execution.kernel")

    @property
    def state(self) -> Tree:
        state = self.driver.federation.schedule_state
        if "steps" not in state:
            state.update(steps=0, noise_multiplier=self.noise_multiplier, clip_norm=self.options.clip_norm, turns={})
        return state

    def after_round(self) -> None:
        if (self.driver.current_round + 1) % math.ceil(self.conf.server.rounds / MOST_READINGS) == 0:
            self.after_last_round()

    def after_last_round(self) -> None:
        if multiplier := self.state["noise_multiplier"]:
            epsilon = close_epsilon(self.state["steps"], multiplier, self.budget)
            self.driver.server.track("privacy/epsilon", epsilon)
            self._report(epsilon)

    def tag_for_clients(self, tag: str) -> str:
        """The gate lets a figure out by its tag, so those of clients get none that the guarantee covers."""
        is_covered = self.noise_multiplier and any(fnmatchcase(tag, pattern) for pattern in self.covered)
        return f"clients/{tag}" if is_covered else tag

    def charge(self, steps: int) -> None:
        """Before anything is released. Until the next reading, the summary has the whole budget as its bound."""
        self.state["steps"] = steps
        self._report(self.budget.epsilon if self.noise_multiplier else None)

    def key(self) -> bytes:
        if self.options.noise_seed is not None:
            return key_of_seed(self.options.noise_seed)
        # Without noise there is no secret, and the seed repeats the run.
        return self.driver.federation.secret() if self.noise_multiplier else key_of_seed(self.conf.seed)

    def _check(self) -> None:
        options, train = self.conf.privacy, self.plan.data.train
        if options.clip_norm is None and options.clip_quantile is None:
            cut = (
                "gradient is cut."
                if self.unit == "sample"
                else "update is cut. Or let it adapt: privacy.clip_quantile=0.5"
            )
            raise ConfigError(f"privacy.epsilon needs privacy.clip_norm, the norm to which each {self.unit}'s {cut}")
        if options.clip_norm is None:
            options.clip_norm = FIRST_ADAPTIVE_NORM
        units = len(train.users) if self.unit == "client" else train.size(None)
        if options.epsilon is not None and options.delta * units >= 1 and not predates(3):
            raise refusal(
                f"a delta of {options.delta:g} would allow one of the {units:,} {self.unit}s to be given away whole",
                f"Set privacy.delta well below {1 / units:.2g}",
            )
        if any(parameter.is_complex() for parameter in self.plan.model.parameters()):
            raise refusal("the model has complex parameters", "Hold their real and imaginary parts as real ones")

    def _verdict(self) -> str:
        if self.options.epsilon is None:
            return "none, as there is no noise without privacy.epsilon"
        return guarantee.HOLDS if self.options.noise_seed is None else "void for whoever knows privacy.noise_seed"

    def _report(self, epsilon: float | None) -> None:
        state, budget, traits = self.state, self.budget, self.plan.combination.traits
        is_fitted = Setting.FITTED_DATA in traits or Need.FITS_DATA in traits
        given = {"the preprocessing's statistics": is_fitted, "the weights of init_from": self.conf.init_from}
        self.driver.server.summary["privacy"] = {
            "epsilon": epsilon,
            "delta": budget.delta,
            "unit": self.unit,
            "noise_multiplier": state["noise_multiplier"],
            "sample_rate": budget.sample_rate,
            "steps": state["steps"],
            "most_steps": budget.steps,
            "relation": self.relation,
            "guarantee": self._verdict(),
            "covered": self.covered,
            "outside": ", ".join([*filter(given.get, given), OUTSIDE]),
            "calibration": "accountant",
            "clip_norm": state["clip_norm"],
            "noise_std": state["noise_multiplier"] * state["clip_norm"],
        }


def _public_splits(plan: RunPlan) -> list[str]:
    """The held-out sets on which the server evaluates the global model alone, and which hold no client's data."""
    data, model = plan.data, plan.model
    if personalizes(plan.client_class, plan.server_class) or plan.client_class.local_keys(model, plan.client_conf):
        return []
    splits = {"test": data.test if plan.conf.test_mode == "test_in_server" else None, "val": data.val}
    return [name for name, split in splits.items() if split is not None and not len(split.users)]
