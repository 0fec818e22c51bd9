"""LoRA on a pretrained model: a round's time beside a plain PEFT loop's, and the peak memory by number of clients.

python -m benchmarks.lora speed [key=value ...]
python -m benchmarks.lora memory [key=value ...]

The texts are generated, and all reach data.max_length, so that both sides train on batches of one shape.
"""

import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from omegaconf import DictConfig, OmegaConf

import easyfl_ext
from easyfl_ext.tracking.console import table
from easyfl_ext.training.numerics import allowed_cores, repeatable

CONFIG = Path(__file__).parents[1] / "configs" / "shakespeare_lora.yaml"
WORDS = ("the", "king", "is", "not", "my", "good", "lord", "and", "you", "shall")


def configure(folder: str, clients: int, texts: int, settings: list[str]) -> DictConfig:
    draw, file = random.Random(0), Path(folder) / "texts.csv"
    rows = (f"{row % clients},{' '.join(draw.choices(WORDS, k=80))}\n" for row in range(clients * texts))
    file.write_text("speaker,text\n" + "".join(rows))
    place = [f"data.root={file}", f"tracking.log_dir={folder}", "tracking.log_level=ERROR", "data.min_texts=1"]
    return easyfl_ext.load_config(CONFIG, [*place, "device=cpu", "execution.backend=inline", *settings])


def plain_loop(conf: DictConfig) -> Callable[[], None]:
    """A round as one would write it by hand: one model, whose adapter is swapped, and nothing logged or saved."""
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(conf.model_args.name)
    options = OmegaConf.to_container(conf.model_args.lora)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options)).train()  # type: ignore[arg-type]
    own: list[torch.Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    shared, cohort = [parameter.detach().clone() for parameter in own], conf.server.clients_per_round

    def one_round() -> None:
        mean = [torch.zeros_like(tensor) for tensor in shared]
        for _ in range(cohort):
            with torch.no_grad():
                torch._foreach_copy_(own, shared)
            optimizer = torch.optim.AdamW(own, conf.client.optimizer.lr)
            for _ in range(conf.client.local_steps):
                tokens = torch.randint(base.config.vocab_size, (conf.client.batch_size, conf.data.max_length))
                inputs = tokens[:, :-1]
                logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
                optimizer.step()
            torch._foreach_add_(mean, [parameter.detach() for parameter in own], alpha=1 / cohort)
        shared[:] = mean

    return one_round


def speed(settings: list[str]) -> None:
    """The two take turns, the plain loop on all cores. Ours counts from a round's start to the next, with its logs."""
    clock, starts, ends = time.perf_counter, list[float](), list[float]()

    class Alternating(easyfl_ext.BaseServer):
        on_device = True

        def pre_train(self) -> None:
            ends.append(clock())
            with repeatable(allowed_cores(), "cpu"):
                plain_round()
            starts.append(clock())

        def pre_test(self) -> None:
            ends.append(clock())

    easyfl_ext.register_server(Alternating, name="alternating")
    with tempfile.TemporaryDirectory() as folder:
        brief = ["server.rounds=4", "server.test_every=1000", "client.local_steps=2", "server.mixins=[alternating]"]
        conf = configure(folder, 8, 17, [*brief, *settings])
        plain_round = plain_loop(conf)
        easyfl_ext.run(conf)
    # The first round warms both up.
    rows = [[end - start, start - before] for before, start, end in zip(ends[1:], starts[1:], ends[2:], strict=False)]
    medians = [
        *map(statistics.median, zip(*rows, strict=True)),
        statistics.median(plain / ours for ours, plain in rows),
    ]
    print(table(["ours, s", "plain, s", "times plain"], [medians]))


def peak_megabytes(clients: int, settings: list[str]) -> float:
    """Of a round in which every client trains."""
    brief = ["server.rounds=1", f"server.clients_per_round={clients}", "client.local_steps=1", "client.batch_size=1"]
    with tempfile.TemporaryDirectory() as folder:
        easyfl_ext.run(configure(folder, clients, 2, [*brief, "data.max_length=4", "server.batch_size=4", *settings]))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(settings: list[str]) -> None:
    rows = []
    for clients in (4, 40):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            rows.append([clients, process.submit(peak_megabytes, clients, settings).result()])
    print(table(["clients", "peak MiB"], rows))


if __name__ == "__main__":
    {"speed": speed, "memory": memory}[sys.argv[1]](sys.argv[2:])
