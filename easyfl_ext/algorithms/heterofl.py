"""HeteroFL (Diao et al., 2021, arXiv 2010.01264): a client of rate r trains the first r of each layer's channels."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.client import BaseClient
from easyfl_ext.config import option
from easyfl_ext.datasets import Inputs
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.models import hidden_layers, narrowed
from easyfl_ext.needs import Need
from easyfl_ext.privacy import privacy_unit
from easyfl_ext.registry import register_algorithm
from easyfl_ext.seeding import derive_seed
from easyfl_ext.server import BaseServer
from easyfl_ext.training import BatchNorm, held_tensors, model_call, model_output, sample_count
from easyfl_ext.types import Tree
from easyfl_ext.weights import all_finite, load_weights


@dataclass
class HeteroFLOptions:
    #: They are dealt to the clients in turn, so a rate that is listed twice goes to twice as many.
    rates: list[float] = option([1.0, 0.5, 0.25])
    #: Whether a client's rate is instead drawn anew in each round.
    redraw: bool = False
    #: The rates of particular clients, by id.
    rate_of: dict[str, float] = field(default_factory=dict)


class HeteroFLClient(BaseClient):
    self_contained = True

    def pre_train(self) -> None:
        super().pre_train()
        self.aggregation_weight = 1.0

    @torch.no_grad()
    def answer_question(self, question: str) -> Tree:
        """`statistics` are each BatchNorm layer's, over a pass of the training data."""
        if question != "statistics":
            return super().answer_question(question)
        norms = _batch_norms(self.model.eval())
        for norm in norms.values():
            norm.reset_running_stats()
            norm.train()
        momenta, seen, batches = [norm.momentum for norm in norms.values()], 0, 0
        for batch in self.batches_on_device(self.load_loader(self.conf)):
            seen, batches = seen + sample_count(batch), batches + 1
            for norm in norms.values():
                norm.momentum = sample_count(batch) / seen
            model_output(self.model, batch)
        for norm, momentum in zip(norms.values(), momenta, strict=True):
            norm.momentum = momentum
        sums = {name: seen * torch.stack(list(norm.buffers())[:2]) for name, norm in norms.items()}
        return {"samples": seen, "batches": batches, "sums": sums}


class HeteroFLServer(BaseServer):
    transient = ("dealt_rates",)
    on_device = self_contained = True

    @classmethod
    def needs(cls, conf: DictConfig) -> set[Need]:
        return {Need.NARROW_MODELS, Need.WHOLE_MODELS, *[Need.CHANGING_WIDTHS] * conf.heterofl.redraw}

    @classmethod
    def check_batch(cls, model: nn.Module, x: Inputs, conf: DictConfig) -> None:
        super().check_batch(model, x, conf)
        rates = {*conf.heterofl.rates, *conf.heterofl.rate_of.values()}
        if not conf.heterofl.rates or min(rates) <= 0 or max(rates) != 1:
            raise ConfigError("heterofl.rates must be above 0, and the largest must be 1, as in [1,0.5,0.25].")
        if privacy_unit(conf):
            conf.privacy.vectorized = False  # Opacus would not see the scaling.
        shapes = [own.shape for own in held_tensors(model_call()(model.eval(), x))]
        for rate in sorted(rates):
            try:
                narrow = model_call()(narrowed(model, rate), x)
                problem = "its output would shrink" * (shapes != [own.shape for own in held_tensors(narrow)])
            except Exception as error:
                problem = str(error).partition("\n")[0]
            if problem:
                raise ConfigError(
                    f"HeteroFL cannot cut this model to the rate {rate:g}: {problem}. It needs linear, convolutional "
                    "and norm layers, added in the order in which they run, and no widths that are fixed in forward."
                )

    def pre_run(self) -> None:
        super().pre_run()
        for cid in self.conf.heterofl.rate_of.keys() - self.dealt_rates.keys():
            raise ConfigError(f"heterofl.rate_of names '{cid}', which is no client. {suggest(cid, self.dealt_rates)}")

    @cached_property
    def dealt_rates(self) -> dict[str, float]:
        return dict(zip(self._run_context.transport.clients("train"), itertools.cycle(list(self.conf.heterofl.rates))))

    def group_for_download(self, cid: str) -> str:
        options = self.conf.heterofl
        drawn = options.rates[derive_seed(self.conf.seed, self._current_round, cid, "rate") % len(options.rates)]
        return str(options.rate_of.get(cid, drawn if options.redraw else self.dealt_rates[cid]))

    @classmethod
    def model_for_group(cls, model: nn.Module, group: str) -> nn.Module:
        narrow = narrowed(super().model_for_group(model, group), float(group))
        for norm in _batch_norms(narrow).values():
            norm.track_running_stats = False
            norm.running_mean = norm.running_var = norm.num_batches_tracked = None
        for layer in hidden_layers(narrow) if float(group) < 1 else ():
            layer.register_forward_hook(_Scaler(float(group)))
        return narrow

    @torch.no_grad()
    def pre_test(self) -> None:
        """No width's statistics suit another, so BatchNorm's are measured on the whole model, when it is needed."""
        super().pre_test()
        norms = _batch_norms(self._model)
        clients = self._clients if self.conf.server.test_all else self.selected_clients
        asked = self.ask_clients("statistics", clients, whole=True) if norms else {}
        whole = (own for own in asked.values() if own.keys() >= {"samples", "batches", "sums"})
        answers = [own for own in whole if own["sums"].keys() == norms.keys() and all_finite(own["sums"].values())]
        samples, batches = (sum(answer[key] for answer in answers) for key in ("samples", "batches"))
        for name, norm in norms.items() if samples else ():
            mean, variance = torch.stack([answer["sums"][name] for answer in answers]).sum(0) / samples
            load_weights(
                norm, {"running_mean": mean, "running_var": variance, "num_batches_tracked": torch.as_tensor(batches)}
            )


@dataclass(frozen=True)
class _Scaler:
    rate: float

    def __call__(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output / self.rate if layer.training else output


def _batch_norms(model: nn.Module) -> dict[str, Any]:
    return {name: own for name, own in model.named_modules() if isinstance(own, BatchNorm) and own.track_running_stats}


register_algorithm(
    "heterofl",
    client=HeteroFLClient,
    server=HeteroFLServer,
    options=HeteroFLOptions,
    defaults={"client": {"clip_grad": 1.0}},
)
