"""What is done with a finished run: predicting for new rows, and evaluating it again."""

from easyfl_ext.tools.evaluation import evaluate
from easyfl_ext.tools.prediction import predict

__all__ = ["evaluate", "predict"]
