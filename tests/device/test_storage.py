"""Storages, and what else reads a tensor's memory: each works or says what to do instead."""

import copy
import io
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from helpers import INDUCTOR, LAZY, ROOT, assert_matches_eager, ramp, run_python
from torch import nn

from torch_lazy._torch.storages import CAN_RESIZE

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")

USES = {
    "clone": lambda s: s.clone().fill_(1),
    "copy": lambda s: copy.copy(s),
    "copy_": lambda s: s.copy_(torch.UntypedStorage(range(24))),
    "new": lambda s: s.new(),
    "byteswap": lambda s: s.byteswap(torch.float32) or s,
    "setitem": lambda s: s.__setitem__(slice(4, 8), 0) or s,
    "from_size": lambda s: torch.UntypedStorage(3, device=s.device).fill_(7),
    "from_values": lambda s: torch.UntypedStorage([1, 2, s[3]], device=s.device.type),
    "upload": lambda s: torch.UntypedStorage([1, 2]).to(device=s.device),
    "typed": lambda s: torch.TypedStorage([1.5, 2], dtype=torch.half, device=s.device).clone(),
    "cast": lambda s: s.int(),
}


@pytest.mark.parametrize("name", USES)
def test_storage_method_matches_eager(backend, name):
    def program(device):
        x = ramp(2, 3).to(device) * 2
        result = USES[name](x.untyped_storage())
        assert result.device.type == device.type
        return result.tolist(), x + 1

    assert_matches_eager(program)


@pytest.mark.skipif(not CAN_RESIZE, reason="this torch cannot resize a storage of ours")
def test_storage_is_freed_and_refilled_under_its_tensors(backend):
    def program(device):
        x = ramp(2, 3).to(device) * 2
        row, before, storage = x[1], x + 1, x.untyped_storage()
        grown = storage.resize_(40).nbytes(), x.clone()
        freed = storage.resize_(0).nbytes()
        storage.resize_(24)
        x.copy_(before)
        return grown, freed, row

    assert_matches_eager(program)


def sparse_gradient(x):
    nn.Embedding(3, 2, sparse=True).to(LAZY)(x.long()).sum().backward()


@pytest.mark.parametrize(
    ("attempt", "advice"),
    [
        (lambda x: x.untyped_storage()[2:4], "slice the tensor"),
        (lambda x: x.untyped_storage().resize_(-1), "number of bytes|resize the tensor"),
        (lambda x: x.share_memory_(), r"send tensor\.cpu"),
        (lambda x: ForkingPickler.dumps(x), r"send tensor\.cpu"),
        (lambda x: x.numpy(), r"Tensor\.cpu"),
        (lambda x: torch.from_dlpack(x), r"export tensor\.cpu"),
        (lambda x: x.to_sparse(), "to_dense"),
        (lambda x: x.cpu().to_sparse().to(LAZY), "to_dense"),
        (lambda x: x.cpu().to_sparse() @ x, "to_dense"),
        (lambda x: x.cpu().to_sparse_csr().to(LAZY), "to_dense"),
        (lambda x: torch.quantize_per_tensor(x.cpu(), 1, 0, torch.qint8).to(LAZY), "dequantize"),
        (sparse_gradient, "sparse=False"),
        (lambda x: torch.nested.nested_tensor([x.cpu()]).to(LAZY), "jagged"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_limit_is_refused_and_nothing_is_lost(attempt, advice):
    x = torch.ones(2, 2, device=LAZY) * 2
    with pytest.raises(Exception, match=advice):
        attempt(x)
    assert x.sum().item() == 8


def test_cpu_storages_are_as_they_were():
    x = torch.arange(4, dtype=torch.uint8)
    assert x.untyped_storage()[1:3].tolist() == [1, 2]
    assert torch.from_dlpack(x).data_ptr() == x.data_ptr()
    assert x.share_memory_().is_shared()
    torch.save(x, io.BytesIO(), _use_new_zipfile_serialization=False)


@pytest.mark.slow
def test_no_method_crashes():
    done = run_python(ROOT / "tests/sweeps/sweep_methods.py", check=False, preloaded=INDUCTOR)
    last = done.stdout.splitlines()[-1]
    assert done.returncode == 0, (last, done.stderr[-2000:])
    assert int(last) > 1000
