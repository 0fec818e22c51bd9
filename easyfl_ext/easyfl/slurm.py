"""`distributed.slurm`, for one process."""

import os

import torch

from easyfl_ext.errors import ConfigError


def setup(port: int = 23344) -> tuple[int, int, int, str]:
    """(rank, local rank, world size, address). Programs pass the world size as `gpu`, so it is 0 without a GPU."""
    tasks = os.environ.get("SLURM_NTASKS", "1")
    # Only srun sets the step's nodes. The script of a job with several tasks is one process.
    if "SLURM_STEP_NODELIST" in os.environ and tasks != "1":
        raise ConfigError(
            f"Slurm started {tasks} tasks, and each would carry out the whole run. "
            "Start one (srun --ntasks=1), and set gpu to the number of GPUs: the run starts a worker on each."
        )
    return 0, 0, min(1, torch.cuda.device_count()), ""
