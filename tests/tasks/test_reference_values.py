import pytest
import torch

import easyfl_ext
from easyfl_ext import FederatedTensorDataset
from tests.support import Net, assert_close, reference

REFERENCE = reference("classification")


def tensors(values):
    return {name: torch.tensor(value) for name, value in values.items()}


@pytest.mark.wide
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", REFERENCE["cases"])
def test_matches_the_original_implementation(name, batched):
    case, model = REFERENCE["cases"][name], Net()
    model.load_state_dict(tensors(REFERENCE["init"]))
    data = FederatedTensorDataset(REFERENCE["clients"], simulated=True)
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(data, data)

    result = easyfl_ext.run({**case["config"], "execution": {"batched": batched}})

    assert_close({key: result.model.state_dict()[key] for key in case["global"]}, tensors(case["global"]))
    for cid, head in case.get("heads", {}).items():
        assert_close(result.client_model(cid), tensors({**case["global"], **head}))
