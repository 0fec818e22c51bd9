"""`tracking.metric` and `tracking.evaluation`: EasyFL's names of figures, and its measures of a model."""

from torch import nn

TRAIN_LOSS, TRAIN_ACCURACY, AVG_TRAIN_LOSS = "train_loss", "train_accuracy", "avg_train_loss"
TEST_LOSS, TEST_ACCURACY = "test_loss", "test_accuracy"
TEST_LOCAL_LOSS, TEST_LOCAL_ACCURACY = "test_local_loss", "test_local_accuracy"

ROUND_TIME, TRAIN_TIME, TEST_TIME, TRAIN_EPOCH_TIME = "round_time", "train_time", "test_time", "train_epoch_time"
UPLOAD_TIME, TRAIN_UPLOAD_TIME, TEST_UPLOAD_TIME = "upload_time", "train_upload_time", "test_upload_time"
TRAIN_DISTRIBUTE_TIME, TEST_DISTRIBUTE_TIME = "train_distribute_time", "test_distribute_time"

DOWNLOAD_SIZE, TRAIN_DOWNLOAD_SIZE, TEST_DOWNLOAD_SIZE = "download_size", "train_download_size", "test_download_size"
TRAIN_UPLOAD_SIZE, TEST_UPLOAD_SIZE = "train_upload_size", "test_upload_size"


def count_model_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def model_size(model: nn.Module, param_size: int = 32) -> float:
    """The parameters' size in MiB, at `param_size` bits each."""
    return count_model_params(model) * param_size / 2**23
