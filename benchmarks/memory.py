"""Resident memory over 10,000 training steps, on the lazy device and in eager. Linux only."""

import argparse
import os
import sys
from pathlib import Path

from turns import serve, take_turns

STEPS_PER_SAMPLE = 1000
SAMPLES = 11


def resident_megabytes(device: str):
    import torch

    import torch_lazy

    layers = torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 4)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    while True:
        for _ in range(STEPS_PER_SAMPLE):
            x, y = torch.randn(16, 32).to(device), torch.randint(4, (16,)).to(device)
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            torch_lazy.mark_step()
        torch_lazy.wait_compiles()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        yield {"megabytes": pages * os.sysconf("SC_PAGE_SIZE") / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    if device := parser.parse_args().serve:
        serve(resident_megabytes(device))
        return
    commands = {device: [sys.executable, __file__, "--serve", device] for device in ("cpu", "lazy")}
    for device, samples in take_turns(commands, SAMPLES).items():
        first, last = samples[0]["megabytes"], samples[SAMPLES - 1]["megabytes"]
        print(
            f"{device:<5} {first:.1f} MB, and {last:.1f} MB 10,000 steps later ({last / first:.3f})"
        )


if __name__ == "__main__":
    main()
