"""What programs import for EasyFL's gRPC training: `start_server` and the like, `pb` and `protocol.codec`."""

import pickle
from types import SimpleNamespace
from typing import NoReturn

from easyfl_ext.easyfl.attributes import REMOTE
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks.scope import turn_scope

DATA_TYPE_PARAMS, DATA_TYPE_PERFORMANCE = 0, 1
Performance = SimpleNamespace
marshal, unmarshal = pickle.dumps, pickle.loads


class UploadContent(SimpleNamespace):
    """Clients put their test's figures in one, as `_upload_holder`, which EasyFL itself never reads."""

    def __init__(self, **fields: object) -> None:
        super().__init__(**fields)
        turn_scope().warn("An UploadContent is not uploaded. To report figures, set test_accuracy and test_loss.")


def start_service(*arguments: object, **options: object) -> NoReturn:
    raise ConfigError(f"{REMOTE} To simulate the clients, call init and run.")


start_server = start_client = start_remote_server = start_remote_client = start_service
