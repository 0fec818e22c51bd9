"""The process-wide settings on which a result depends, made the same wherever a job runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch

from easyfl_ext.config.environment import default_variables
from easyfl_ext.errors import ConfigError
from easyfl_ext.version import predates

#: Repeatable matrix products, and a queue of the card for each lane: lanes that share one cannot overlap.
CUDA_VARIABLES = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")


@dataclass(frozen=True)
class Numerics:
    threads: int
    default_dtype: torch.dtype
    deterministic: bool
    warns_only: bool
    cudnn_deterministic: bool
    cudnn_benchmark: bool
    #: Torch's deterministic mode would also fill each new tensor with NaN, at a kernel apiece.
    fills_empty: bool
    #: Which of attention's kernels may be used: flash, memory-efficient, cuDNN's, and plain mathematics.
    attention: tuple[bool, ...]

    @classmethod
    def current(cls) -> "Numerics":
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cudnn.deterministic,
            torch.backends.cudnn.benchmark,
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
            tuple(getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _ATTENTION_KERNELS),
        )

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        # The setter imports torch's compiler, which takes seconds.
        if self.deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warns_only)
        torch.backends.cudnn.deterministic = self.cudnn_deterministic
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.utils.deterministic.fill_uninitialized_memory = self.fills_empty  # type: ignore[attr-defined]
        for kernel, is_enabled in zip(_ATTENTION_KERNELS, self.attention, strict=True):
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_enabled)


@contextmanager
def repeatable(threads: int, device: str) -> Iterator[None]:
    """Fix the threads, and on CUDA ask for repeatable kernels, for the length of a run."""
    before = Numerics.current()
    wanted = replace(before, threads=threads, cudnn_deterministic=True, cudnn_benchmark=False)
    if device.startswith("cuda") and not before.deterministic:
        wanted = replace(wanted, deterministic=True, warns_only=True, fills_empty=False)
    if device.startswith("cuda") and wanted.warns_only and not predates(3):
        # The fused kernels have a backward pass that repeats only in the strict mode, which refuses other layers.
        wanted = replace(wanted, attention=(False, False, False, True))
    wanted.apply()
    try:
        with torch.enable_grad(), using_device(local_device(device)):
            yield
    finally:
        before.apply()


@contextmanager
def using_device(device: str) -> Iterator[None]:
    if not device.startswith("cuda"):
        yield
        return
    with default_variables(CUDA_VARIABLES):
        torch.cuda.init()
        with torch.cuda.device(torch.device(device).index or 0):
            yield


@cache
def warm_up_optimizers() -> None:
    """Call it before a clock starts: a process's first optimiser spends seconds on importing more of torch."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.0).step()


def allowed_cores() -> int:
    """The cores that this process may really use, under its affinity and its cgroup's quota."""
    import loky

    return int(loky.cpu_count())


def local_device(device: str) -> str:
    """The run's device where this process has it. The driver of a cluster may lack its workers' GPUs."""
    return device if device == "cpu" or _is_here(torch.device(device)) else "cpu"


def _is_here(device: torch.device) -> bool:
    return device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()


def resolve_device(name: str, must_be_here: bool = True) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if name.isdigit() else name.lower())
    except RuntimeError:
        raise ConfigError(f"device cannot be '{name}'. Choices: auto, cpu, cuda, cuda:N.") from None
    if must_be_here and not _is_here(device):
        raise ConfigError(
            f"device '{name}' (or gpu: N) asks for a GPU, but torch finds {torch.cuda.device_count()}. Use device=cpu."
        )
    if device.type not in ("cpu", "cuda"):
        raise ConfigError(f"device '{name}' is not supported, as its results would not repeat. Use cpu or cuda.")
    return str(device)
