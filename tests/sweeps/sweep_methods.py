"""Call every method of a lazy tensor and its storages. Any exception will do; a crash will not.

Prints each call before making it, and last the number that returned.
"""

import contextlib
import io
import warnings

import torch

import torch_lazy

warnings.simplefilter("ignore")
torch_lazy.config.backend = "interpreter"

# These take a raw address or file descriptor, and crash on the CPU too when given a wrong one.
UNSAFE = {
    "_set_cdata", "_new_with_weak_ptr", "_free_weak_ref", "_expired", "_resize_with_addr_",
    "_new_shared_fd_cpu", "_new_with_file", "_write_file", "_set_from_file",
}  # fmt: skip
# Functions that are no operators, and reach for a tensor's memory.
FUNCTIONS = [
    torch.as_tensor, torch.asarray, torch.from_dlpack, torch.to_dlpack, torch.from_numpy,
    torch.tensor, torch.Tensor, torch.FloatTensor, torch.UntypedStorage, torch.set_rng_state,
    torch.Generator().set_state, bytes, memoryview,
    lambda x: torch.frombuffer(x, dtype=torch.uint8),
    lambda x: torch.asarray(x, dtype=torch.uint8, copy=True),
    lambda x: torch.save(x, io.BytesIO()),
    lambda x: torch.ones(2, 2).set_(x),
    lambda x: torch.ones(2, 2).map_(x, max),
    lambda x: torch.UntypedStorage(16).copy_(x),
]  # fmt: skip


def tensor():
    return torch.ones(2, 2, device="lazy") * 2


MAKERS = [tensor, lambda: tensor().untyped_storage(), lambda: tensor().storage()]


def attempt(label, function, *args):
    print(label, flush=True)
    with contextlib.suppress(Exception):
        result = function(*args)
        repr(result), repr(args)  # Reads whatever they hold.
        return 1
    return 0


def call(owner, name, *args):
    found = getattr(owner, name)
    return found(*args) if callable(found) else found


returned = 0
for make in MAKERS:
    for name in sorted(set(dir(make())) - UNSAFE):
        for args in [(), (1,), (make(),), (make(), make()), (abs,), (torch.int16,), (0, 1)]:
            label = type(make()).__name__, name, [type(each).__name__ for each in args]
            returned += attempt(label, call, make(), name, *args)
    for function in FUNCTIONS:
        returned += attempt((function, type(make())), function, make())
print(returned)
