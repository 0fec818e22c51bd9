"""`privacy.unit: client`: a secret Poisson sample trains, and the server sees the noisy sum over a fixed count."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from easyfl_ext.conflicts import Combination, Setting, Trait, in_use
from easyfl_ext.errors import ConfigError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.needs import Need
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.privacy import guarantee, trials
from easyfl_ext.privacy.feature import Privacy, refusal
from easyfl_ext.privacy.gaussian import GaussianRound
from easyfl_ext.privacy.streams import poisson_sample, secret_streams
from easyfl_ext.privacy.transforms import PrivateClipping
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.server.handles import ClientHandle
from easyfl_ext.transforms import Transform
from easyfl_ext.version import predates
from easyfl_ext.weights import Layout

logger = logging.getLogger(__name__)


class ClientPrivacy(Privacy):
    unit, relation, hides_cohort = "client", guarantee.RELATION, True
    #: The figures that the server acts on in this round.
    _tags: Sequence[str] = ()

    def traits(self) -> dict[Trait, str]:
        weighs = self.conf.server.aggregation_strategy != "equal"
        return super().traits() | in_use({Setting.CLIENT_PRIVACY: True, Setting.EQUAL_NOISE: weighs})

    def traits_of_plan(self, plan: RunPlan) -> dict[Trait, str]:
        # A server cannot see the gaps in real sites' data.
        has_gaps = plan.objective.tasks_with_gaps or self.conf.data.get("tasks_per_client") or plan.sites is not None
        return super().traits_of_plan(plan) | in_use({Setting.PRIVATE_GAPS: has_gaps})

    def prepare(self, plan: RunPlan, is_new: bool) -> None:
        super().prepare(plan, is_new)
        has_figures = Need.NOISY_FIGURES in plan.combination.traits
        self.covered += ["the figures that the server acts on"] * has_figures
        GaussianRound(self.options, self.noise_multiplier, plan.cohort).update_share(has_figures)

    def prepare_unit(self) -> tuple[float, int]:
        conf, cohort = self.conf, self.plan.cohort
        for key in ("sample_rate", "turns"):
            if conf.privacy[key] is not None:
                raise ConfigError(
                    f"privacy.{key} is for privacy.unit=sample. Here server.clients_per_round sets the rate."
                )
        if conf.server.aggregation_content == "all":
            self._check_buffers()
        if conf.privacy.clip_quantile is not None and conf.privacy.count_noise is None:
            conf.privacy.count_noise = cohort / 20
        conf.server.aggregation_strategy = "equal"
        logger.info(
            "Each client joins a round at random, %d on average (server.clients_per_round). They weigh equally.",
            cohort,
        )
        return cohort / len(self.plan.data.train.users), conf.server.rounds

    @contextmanager
    def around_training(self) -> Iterator[None]:
        driver, round_id = self.driver, self.driver.current_round
        cids = driver.federation.transport.clients("train")
        self.charge(round_id + 1)
        self._tags = list(driver.run("figures_acted_on"))
        places = poisson_sample(len(cids), self.budget.sample_rate, secret_streams(self.key(), ("cohort", round_id))[0])
        driver.selected = [ClientHandle(driver.federation, cids[place]) for place in places]
        yield
        driver.selected = []

    def on_arrival(self) -> Sequence[Transform]:
        # A real site's weight is only replaced, so that no site can end the run.
        is_guarded = self.plan.sites is None and not predates(3)
        return [PrivateClipping(self.state["clip_norm"], self.plan.combination if is_guarded else Combination())]

    def after_sum(self, cohort: Cohort) -> None:
        self._check_sum(cohort)
        state, expected, figures = self.state, self.plan.cohort, self.driver.figures
        mechanism = GaussianRound(self.options, state["noise_multiplier"], expected)
        release = mechanism.release(cohort, state["clip_norm"], self._tags, self.key(), self.driver.current_round)
        still = {name: torch.zeros_like(cohort.start[name], dtype=torch.float64) for name in cohort.layout.buffers}
        sums = {tag: (mean * expected, expected) for tag, mean in release.figures.items()}
        cohort.release(release.update | still, Metrics.of_plain({"sums": sums, "tallies": {}, "kept": {}}))
        figures |= cohort.tracked.means()
        figures |= {"privacy/clip_norm": state["clip_norm"], "privacy/noise_std": release.noise_std}
        state["clip_norm"] = mechanism.next_clip_norm(state["clip_norm"], release)

    def _check_buffers(self) -> None:
        plan = self.plan
        sent = Layout.of(plan.model, plan.client_class.local_keys(plan.model, plan.client_conf)).buffers
        if statistics := next((name for name in sent if name.rpartition(".")[2] == "running_mean"), None):
            raise refusal(
                f"BatchNorm's statistics ('{statistics}') would leave the clients without noise",
                "Use GroupNorm or LayerNorm (model_args.norm=group), or algorithm=fedbn, whose clients keep them",
            )
        for name in filter(sent.__contains__, trials.changed_by_forward(plan) if sent else ()):
            raise refusal(
                f"training changes the buffer '{name}', which would leave the clients without noise",
                "List it in the client's local_keys, or set server.aggregation_content=parameters to leave it as it is",
            )

    def _check_sum(self, cohort: Cohort) -> None:
        """Refuse what the classes have done without declaring it."""
        context, client = self.driver.federation, self.plan.client_class.__name__
        if cohort.aggregate.rule.holds_updates:
            raise ConfigError("A private round needs the plain sum of the updates. Do not change the rule in a hook.")
        if cohort.aggregate.extras:
            context.require(Need.EXTRAS, client)
        if cohort.layout.buffers:
            mean = cohort.aggregate.result({})
            if changed := next((name for name in cohort.layout.buffers if name in mean and mean[name].any()), None):
                context.warn_once(
                    f"Clients change the buffer '{changed}'. It has no noise, so the global model's stays as it is."
                )
