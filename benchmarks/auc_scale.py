"""CPU time and added peak memory of one evaluation with `auc`, at N and 10 N samples, beside scikit-learn's figure.

python benchmarks/auc_scale.py [N]
"""

import resource
import subprocess
import sys
import tempfile
import time

FEATURES = 8


def measure(samples: int, classes: int, test_mode: str) -> None:
    """In a process of its own, as a peak cannot be reset. What the imports cost is left out."""
    import torch
    import torchmetrics  # noqa: F401
    from sklearn.metrics import roc_auc_score

    import easyfl_ext

    class Timed(easyfl_ext.BaseServer):
        def test(self) -> None:
            memory, started = _peak_mib(), time.process_time()
            super().test()
            self.summary.update(cpu_seconds=time.process_time() - started, mib=_peak_mib() - memory)

    torch.manual_seed(0)
    model, x = torch.nn.Linear(FEATURES, classes), torch.randn(samples, FEATURES)
    y = (5 * model(x) + 2 * torch.randn(samples, classes)).argmax(1)
    test = {str(cid): {"x": x[cid::100], "y": y[cid::100]} for cid in range(100)}
    easyfl_ext.register_dataset({cid: {"x": own["x"][:50], "y": own["y"][:50]} for cid, own in test.items()}, test)
    easyfl_ext.register_model(model)
    easyfl_ext.register_server(Timed)
    with tempfile.TemporaryDirectory() as folder:
        result = easyfl_ext.run(
            {
                "metrics": ["auc"],
                "test_mode": test_mode,
                "device": "cpu",
                "server.rounds": 1,
                "execution": {"backend": "inline", "threads": 1},
                "tracking": {"log_dir": folder, "log_level": "ERROR"},
            }
        )
        scores = result.model(x).detach().double().softmax(1).numpy()
    started = time.process_time()
    expected = roc_auc_score(y.numpy(), scores[:, 1] if classes == 2 else scores, multi_class="ovr")
    print(
        f"{samples:>9,} samples, {classes:>2} classes, {test_mode}: {result.summary['cpu_seconds']:.2f} s, "
        f"{result.summary['mib']:.0f} MiB added, auc {result.metrics['test/auc']:.6f}; "
        f"scikit-learn on ready scores: {time.process_time() - started:.2f} s, auc {expected:.6f}"
    )


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(samples: int) -> None:
    for classes, test_mode in ((2, "test_in_server"), (10, "test_in_server"), (2, "test_in_client")):
        for count in (samples, 10 * samples):
            subprocess.run([sys.executable, __file__, str(count), str(classes), test_mode], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        measure(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
