import itertools
import math
import pickle

import pytest
import torch

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks import get_losses
from easyfl_ext.tasks.taskonomy import CHANNELS, TASK_LETTERS, task_names, taskonomy_tasks

SEGMENTATION = taskonomy_tasks()["segment_semantic"]


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_letters_name_tasks_in_the_order_given():
    assert task_names("nsc") == ["normal", "segment_semantic", "principal_curvature"]
    assert [CHANNELS[name] for name in task_names("sdnkterac")] == [18, 1, 3, 1, 1, 1, 1, 3, 2]


@pytest.mark.parametrize(("letters", "message"), [("sdx", "unknown letter 'x'"), ("sds", "repeats the letter 's'")])
def test_bad_letters_are_refused(letters, message):
    with pytest.raises(ConfigError, match=message):
        task_names(letters)


def test_the_geometric_tasks_are_registered_as_masked():
    assert [letter for letter, name in TASK_LETTERS.items() if registry.tasks[name].masked] == list("dnerc")


def test_tasks_survive_pickling():
    assert pickle.loads(pickle.dumps(taskonomy_tasks(True))) == taskonomy_tasks(True)


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 1, 1, 3)])
def test_segmentation_averages_over_labelled_pixels(shape):
    output = torch.zeros(1, 18, 1, 3)
    output[0, 5, 0, 1] = math.log(17)  # half of the probability
    target = torch.tensor([0, 5, 17]).view(shape)
    assert SEGMENTATION.loss(output, target).item() == pytest.approx((math.log(2) + math.log(18)) / 2)
    assert SEGMENTATION.count(target) == 2


def test_segmentation_without_labelled_pixels_has_zero_loss_and_gradient():
    output = draw(2, 18, 4, 4).requires_grad_()
    loss = SEGMENTATION.loss(output, torch.zeros(2, 4, 4, dtype=torch.long))
    loss.backward()
    assert loss == 0
    assert torch.equal(output.grad, torch.zeros_like(output))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_masked_pixels_count_as_zero_in_the_mean(dtype):
    loss = taskonomy_tasks()["principal_curvature"].loss
    output = torch.tensor([[[[1.0, -100.0]], [[-3.0, 100.0]]]])
    assert loss(output, torch.zeros_like(output), torch.tensor([[[[1, 0]]]], dtype=dtype)) == 1
    assert loss(output, torch.zeros_like(output), None) == 51


def test_a_target_without_a_channel_axis_is_not_broadcast():
    output = draw(3, 1, 4, 4)
    assert taskonomy_tasks()["keypoints2d"].loss(output, output[:, 0] + 2).item() == pytest.approx(2)


def test_rotate_loss_forgives_a_one_pixel_shift_in_depth_and_normals():
    target = draw(2, 1, 6, 7)
    output = torch.stack([target[0].roll((1, -1), (1, 2)), target[1].roll(1, 2)])
    tasks = taskonomy_tasks(rotate_loss=True)
    forgiving = [letter for letter in "dnktreac" if tasks[TASK_LETTERS[letter]].loss(output, target) == 0]
    assert forgiving == list("dn")
    assert tasks["depth_zbuffer"].loss(target.roll(2, 3), target) > 0.5
    assert taskonomy_tasks()["depth_zbuffer"].loss(output, target) > 0.5


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_rotate_loss_and_its_gradient_match_a_search_image_by_image(layout):
    output = draw(5, 3, 6, 8).contiguous(memory_format=layout).requires_grad_()
    target, mask = draw(5, 3, 6, 8, seed=1), draw(5, 1, 6, 8, seed=2) > -0.5
    expected = sum(
        min(
            ((image.roll(shift, (1, 2)) - wanted).abs() * valid)[:, 1:-1, 1:-1].mean()
            for shift in itertools.product((-1, 0, 1), repeat=2)
        )
        for image, wanted, valid in zip(output, target, mask, strict=True)
    ) / len(output)
    loss = taskonomy_tasks(rotate_loss=True)["normal"].loss(output, target, mask)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, output), torch.autograd.grad(expected, output))


def test_weights_as_text_go_by_the_originals_order_and_a_list_by_the_tasks(caplog):
    assert get_losses("sde", False, "1,2,3").weights == get_losses("sde", False, [1, 2, 3]).weights
    assert not caplog.text
    assert get_losses("tec", False, [1, 2, 3]).weights["edge_texture"] == 1
    by_text = get_losses("tec", False, "1, 2,3").weights
    assert by_text == {"edge_occlusion": 1, "edge_texture": 2, "principal_curvature": 3}
    assert "in the order etc" in caplog.text
