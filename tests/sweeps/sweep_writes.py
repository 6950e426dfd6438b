"""Random programs of overlapping slice writes through Inductor, each write done in place.

Too slow for the test suite: `make sweep` runs it.
"""

import random
import sys
import tempfile

import torch
from helpers import assert_matches_eager, ramp, use

import torch_lazy
from torch_lazy._torch.inductor.fixes import writes
from torch_lazy.backends.inductor.passes import stencils

SIZE = 12


def program_for(seed):
    def program(device):
        chooser = random.Random(seed)
        tensors = [ramp(SIZE, SIZE).add(i).to(device) for i in range(3)]
        tensors += [tensors[0] * 0.5, tensors[1] @ tensors[2] / 20]
        order = torch.arange(SIZE).roll(5).to(device) if seed % 3 == 0 else None
        kept = []

        def window(tensor, shape):
            tensor = tensor.t() if chooser.random() < 0.2 else tensor
            starts = [chooser.randint(0, SIZE - size) for size in shape]
            return tensor[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))]

        for _ in range(12):
            target = chooser.choice(tensors)
            shape = [chooser.choice([1, 9, 11, SIZE]) for _ in range(2)]
            a, b = (window(chooser.choice([target, target, *tensors]), shape) for _ in range(2))
            match chooser.randrange(7):
                case 0:
                    window(target, shape).copy_(a.clone())
                case 1:
                    window(target, shape).copy_((a + b) * 0.5)
                case 2:
                    window(target, shape).add_(a.sin())
                case 3:
                    window(target, shape).fill_(0.25)
                case 4:
                    window(target, shape).copy_(a.flip(0) - b.mean(1, keepdim=True))
                case 5 if order is not None:
                    target[order] = target * 0.5
                case _:
                    kept.append(a * 3)
        torch_lazy.mark_step()
        return tensors[: chooser.randint(2, 5)], kept

    return program


if __name__ == "__main__":
    use("inductor")
    torch_lazy.config.check = "off"
    writes.LARGE_TENSOR = stencils.MIN_ELEMENTS = 1
    with tempfile.TemporaryDirectory() as torch_lazy.config.cache_dir:
        for seed in range(*map(int, sys.argv[1:] or ["60"])):
            print(seed, end=" ", flush=True)
            assert_matches_eager(program_for(seed), atol=1e-4, rtol=1e-4)
