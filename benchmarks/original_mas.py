"""Compares `xception`, the losses and the paper's data options with the original MAS code.

python -m benchmarks.original_mas PATH, where PATH is applications/mas in a checkout of EasyFL-AI/EasyFL.
"""

import importlib
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import default_collate

import easyfl_ext
from easyfl_ext.datasets import DataSpec
from easyfl_ext.datasets.readers.taskonomy import build_taskonomy
from easyfl_ext.datasets.readers.taskonomy.reader import MASKED_TASKS
from easyfl_ext.models.xception import xception
from easyfl_ext.storage.starting import load_starting_weights
from easyfl_ext.tasks import MASK, get_losses
from easyfl_ext.tasks.taskonomy import CHANNELS, task_names

PAPER = Path(__file__).parents[1] / "configs" / "mas_paper.yaml"


def report(what: str, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    largest = max((ours.float() - theirs.float().reshape(ours.shape)).abs().max().item() for ours, theirs in pairs)
    print(f"{what}: {largest:.1g}")


def write_images(root: Path) -> None:
    """Noise in the real files' formats, with a hole in each depth map."""
    rng = np.random.default_rng(0)
    for task, channels in CHANNELS.items():
        (folder := root / task / "house").mkdir(parents=True)
        for view in (1, 2, 10, 11):
            if task == "segment_semantic":
                pixels = rng.integers(0, channels, (512, 512), np.uint8)
            elif channels > 1 or task == "reshading":
                pixels = rng.integers(0, 256, (512, 512, 3), np.uint8)
            else:
                pixels = rng.integers(0, 8000, (512, 512), np.uint16)
                pixels[:99, :201] = 65535
            Image.fromarray(pixels).save(folder / f"point_0_view_{view}_domain_{task}.png", compress_level=0)


def compare_data(root: Path, dataset: ModuleType) -> tuple[Tensor, dict[str, Tensor]]:
    changes = [f"data.root={root}", "client.task_str=sdnkertac", "data.taskonomy.val_images=[0,1]"]
    test = build_taskonomy(easyfl_ext.load_config(PAPER, [*changes, "data.taskonomy.test_images=[1,3]"])).test
    x, y = next(iter(test.loader(2, None, shuffle=False)))
    original = dataset.TaskonomyLoader(str(root), list(CHANNELS), model_limit=(1, 3), output_size=(256, 256))
    open_image = Image.open

    def as_pillow_9(path: str) -> Image.Image:
        """It widened 16 bits to 32. With later releases, the original reads a hole's 65535 as -1."""
        image = open_image(path)
        return image.convert("I") if image.mode == "I;16" else image

    with mock.patch.object(Image, "open", as_pillow_9):
        their_x, their_y = default_collate([original[0], original[1]])
    report("Inputs", [(x, their_x)])
    report("Targets", ((y[task], their_y[task] * (y[MASK] if task in MASKED_TASKS else 1)) for task in y))
    return x, y


def compare_models(x: Tensor, y: dict[str, Tensor], file: Path, models: ModuleType, losses: ModuleType) -> None:
    tasks = task_names("sdnkt")
    theirs = models.xception(tasks=tasks)
    ours = xception(DataSpec((3, 256, 256), {task: (CHANNELS[task], 256, 256) for task in tasks}))
    save_file(theirs.state_dict(), file)
    load_starting_weights(ours, file, easyfl_ext.load_config({"init_tasks": tasks}))
    print("Parameters:", *(f"{sum(map(torch.numel, model.parameters())):,}" for model in (ours, theirs)))
    outputs, their_outputs = ours(x), theirs(x)
    report("Outputs in training", ((outputs[task], their_outputs[task]) for task in tasks))
    loss = get_losses("sdnkt", True)(outputs, y)
    their_loss = losses.get_losses("sdnkt", True)["Loss"](their_outputs, y)
    (loss + their_loss).backward()
    report("Loss", [(loss, their_loss)])
    report("Gradients", ((a.grad, b.grad) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True)))
    with torch.no_grad():
        outputs, their_outputs = ours.eval()(x), theirs.eval()(x)
    report("Outputs in evaluation", ((outputs[task], their_outputs[task]) for task in tasks))


def main(path: str) -> None:
    # These files need only a base class of EasyFL itself.
    names = ("easyfl", "easyfl.datasets", "easyfl.models", "easyfl.models.model")
    sys.modules.update(dict.fromkeys(names, mock.Mock(BaseModel=nn.Module)))
    sys.path.insert(0, path)
    dataset, models, losses = map(importlib.import_module, ("dataset", "models", "losses"))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_images(root := Path(folder))
        compare_models(*compare_data(root, dataset), root / "original.safetensors", models, losses)


if __name__ == "__main__":
    main(sys.argv[1])
