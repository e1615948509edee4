"""How long `mlrun gradcheck` takes as a whole process, and its peak memory."""

import statistics
import time

from measure import run_process

WORK = {
    "Every primitive, layer and loss, on NumPy": [],
    "An MLP of 1,068,810 values on Fashion-MNIST": ["conf=fashion_mlp", "model.hidden=[1024,256]"],
}

if __name__ == "__main__":
    print("| Check | Seconds (range) | Peak MB |\n| --- | --- | --- |")
    for name, settings in WORK.items():
        times, peaks = [], []
        for _ in range(3):
            began = time.perf_counter()
            peaks.append(run_process("-m", "mlrun", "gradcheck", *settings, "--json")[1])
            times.append(time.perf_counter() - began)
        print(f"| {name} | {statistics.median(times):.1f} ({min(times):.1f}-{max(times):.1f}) | {max(peaks):.0f} |")
