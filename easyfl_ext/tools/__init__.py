"""What is done with a finished run: predicting for new rows, evaluating it again, and exporting its model."""

from easyfl_ext.tools.evaluation import evaluate
from easyfl_ext.tools.export import export
from easyfl_ext.tools.prediction import predict

__all__ = ["evaluate", "export", "predict"]
