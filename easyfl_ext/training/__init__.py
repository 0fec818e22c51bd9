"""The one step loop, and its three forms: ordinary steps, stacked clients and replayed graphs."""

from easyfl_ext.figures.ledger import Later, settle
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.tasks.calling import widened
from easyfl_ext.tasks.nested import held_tensors
from easyfl_ext.tasks.scope import TurnScope, turn_scope
from easyfl_ext.torch_internals import BatchNorm, foreach_copy_, is_compiled
from easyfl_ext.training import loop, rates
from easyfl_ext.training.batches import batch_mover, model_call, model_output, sample_count
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.training.fast.replay import Program
from easyfl_ext.training.fast.tracing import Draws
from easyfl_ext.training.gradients import Passes, gradients_of, parameters_at, staged, trainable, with_gradients
from easyfl_ext.training.step import Step, Tape, losses_code
from easyfl_ext.training.task_weighting import weighted

__all__ = [
    "BatchNorm",
    "Draws",
    "Later",
    "Metrics",
    "Passes",
    "Program",
    "Step",
    "Tape",
    "TurnScope",
    "batch_mover",
    "evaluate",
    "foreach_copy_",
    "gradients_of",
    "held_tensors",
    "is_compiled",
    "loop",
    "losses_code",
    "model_call",
    "model_output",
    "parameters_at",
    "rates",
    "sample_count",
    "settle",
    "staged",
    "trainable",
    "turn_scope",
    "weighted",
    "widened",
    "with_gradients",
]
