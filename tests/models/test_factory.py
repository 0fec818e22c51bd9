import pytest
from torch import nn

import easyfl_ext
from tests.support import client_data, run


def test_a_users_model_that_fails_on_its_arguments_names_them_and_keeps_the_cause():
    easyfl_ext.register_dataset(client_data(), client_data(seed=1))
    easyfl_ext.register_model(lambda width=-1: nn.Linear(4, width), name="mine")
    with pytest.raises(easyfl_ext.ConfigError, match=r"model_args \{'width': 'wide'\}") as caught:
        run({"model": "mine", "model_args.width": "wide"})
    assert isinstance(caught.value.__cause__, TypeError)
    with pytest.raises(RuntimeError, match="negative dimension"):
        run({"model": "mine"})
