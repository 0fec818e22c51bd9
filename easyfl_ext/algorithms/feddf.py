"""FedDF (Lin et al., 2020, arXiv 2006.07242): the server distils the ensemble of the uploads into their mean.

The server's own data is the validation set. It distils on the inputs of most of that, and stops by the rest.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional

from easyfl_ext.algorithms.heads import require_classes
from easyfl_ext.config import option
from easyfl_ext.datasets import Batch, DataBundle
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.seeding import torch_generator
from easyfl_ext.server import MODEL, BaseServer
from easyfl_ext.training import BatchNorm
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, load_weights, snapshot


@dataclass
class FedDFOptions:
    #: The most steps of a round, by Adam with a cosine schedule.
    steps: int = option(100, at_least=0)
    lr: float = option(1e-3, above=0)
    batch_size: int = option(128, at_least=1)
    temperature: float = option(1.0, above=0)
    #: The share of the validation set whose labels choose the best step. With 0, the last step counts.
    check_share: float = option(0.2, at_least=0, below=1)
    check_every: int = option(20, at_least=1)
    #: Distilling ends after this many steps without a lower loss on that share.
    patience: int = option(40, at_least=1)


class FedDFServer(BaseServer):
    needs = (
        Need.ALL_DATA,
        Need.SERVER_DATA,
        Need.UNCLIPPED_UPLOADS,
        Need.WHOLE_MODELS,
        Need.ONE_GLOBAL_MODEL,
        Need.HELD_OUT_DATA,
    )
    keep_uploads = on_device = self_contained = True

    @classmethod
    def arrange_data(cls, data: DataBundle, conf: DictConfig) -> DataBundle:
        data = super().arrange_data(data, conf)
        if data.val is None or not data.val.size() or data.val is data.test:
            raise ConfigError(
                "feddf distils on the server's validation data, and there is none beside the test data. "
                "Set data.validation_split, or register a validation set."
            )
        return data

    @classmethod
    def check_batch(cls, model: nn.Module, x: object, conf: DictConfig) -> None:
        super().check_batch(model, x, conf)
        require_classes("feddf distils the scores of classes")

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        super().apply_update(mean, extras)
        if self.conf.feddf.steps:
            self.distil(list(self.get_client_uploads()[MODEL].values()), *self.own_batches())

    def own_batches(self) -> tuple[list[Batch], list[Batch]]:
        """This round's batches to distil on, whose labels are never read, and those that choose the best step."""
        assert self.val_data is not None
        options, samples = self.conf.feddf, self.val_data.samples()
        rows = torch.randperm(len(samples), generator=torch_generator(self.conf.seed, "feddf"))
        checked, unlabelled = rows.tensor_split([int(options.check_share * len(rows))])
        unlabelled = unlabelled[torch.randperm(len(unlabelled))][: options.steps * options.batch_size]
        to_distil, to_check = (
            [samples.fetch(own) for own in part.split(options.batch_size) if len(own)] for part in (unlabelled, checked)
        )
        return to_distil, to_check

    def distil(self, teachers: Sequence[nn.Module], batches: list[Batch], to_check: list[Batch]) -> None:
        options, student, names = self.conf.feddf, self._model, list(self.global_parameters())
        with torch.no_grad():
            teachers = [teacher.eval() for teacher in teachers]
            targets = [self.log_scores(teachers, batch) for batch in batches]
        for module in student.modules():
            # The statistics stay the clients' mean, and a batch of one does no harm.
            module.training = not isinstance(module, BatchNorm)
        optimizer = torch.optim.Adam([student.get_parameter(name) for name in names], options.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
        best, best_step = snapshot(student, names), 0
        lowest = self.model_figures(student, to_check)["loss"] if to_check else None
        lessons = itertools.islice(itertools.cycle(zip(batches, targets, strict=True)), options.steps)
        for step, (batch, target) in enumerate(lessons, 1):
            with torch.enable_grad():
                own = self.log_scores([student], batch)
                functional.kl_div(own, target, reduction="batchmean", log_target=True).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % options.check_every and step < options.steps:
                continue
            loss = self.model_figures(student, to_check)["loss"] if to_check else 0.0
            if lowest is None or loss < lowest:
                best, best_step, lowest = snapshot(student, names), step, loss if to_check else None
            elif step - best_step >= options.patience:
                break
        load_weights(student.train(), best)
        self.track("feddf/steps", best_step)

    def log_scores(self, models: Sequence[nn.Module], batch: Batch) -> Tensor:
        """The log-probabilities of the models' mean logits."""
        logits = torch.stack([self.model_answer(model, batch) for model in models]).mean(0)
        return functional.log_softmax(logits / self.conf.feddf.temperature, dim=1)


register_algorithm("feddf", server=FedDFServer, options=FedDFOptions, defaults={"data": {"validation_split": 0.1}})
