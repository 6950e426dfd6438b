"""Collectives on lazy tensors. Each function that takes `rank` runs in two real processes."""

import datetime
import gc
import os
import time
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import CPU, LAZY, assert_same, count, fallbacks, ramp, run_script

import torch_lazy
from torch_lazy import mark_step
from torch_lazy.integrations import batches, collectives
from torch_lazy.runtime.execute import futures
from torch_lazy.trace.storage.buffer import buffer_of

BACKENDS = ["interpreter", "checking", "owning"]


def mine(rank, device, *shape):
    """Data that differs between the ranks, and is still pending on the lazy device."""
    return ramp(*shape).to(device) * (rank + 1) + rank


def finish(work):
    assert work is None or work.wait()


def each_collective(rank, device, **options):
    results = {}

    def new(*shape):
        return torch.zeros(shape, device=device)

    def call(function, *args, **kwargs):
        finish(function(*args, **kwargs, **options))
        return args

    for op in ("SUM", "AVG", "MAX", "PRODUCT"):
        results[op] = call(dist.all_reduce, mine(rank, device, 2, 3), getattr(dist.ReduceOp, op))[0]
    for dtype in (torch.int64, torch.bfloat16, torch.complex64, torch.bool):
        results[dtype] = call(dist.all_reduce, mine(rank, device, 4).to(dtype))
    results["scalar"] = call(dist.all_reduce, mine(rank, device, 3).sum())
    results["nothing"] = call(dist.all_reduce, new(0))
    results["broadcast"] = call(dist.broadcast, mine(rank, device, 5), 1)
    reduced = call(dist.reduce, mine(rank, device, 5), 1)
    results["reduce"] = reduced if rank == 1 else None
    results["all_gather"] = call(dist.all_gather, [new(3), new(3)], mine(rank, device, 3))
    results["into"] = call(dist.all_gather_into_tensor, new(4, 3), mine(rank, device, 2, 3))
    results["scattered"] = call(dist.reduce_scatter_tensor, new(2, 3), mine(rank, device, 4, 3))
    pieces = [mine(rank, device, 3), mine(rank, device, 3) + 1]
    results["reduce_scatter"] = call(dist.reduce_scatter, new(3), pieces)
    results["all_to_all"] = call(dist.all_to_all_single, new(4), mine(rank, device, 4))
    sizes = [[1, 3], [2, 2]][rank]
    received = [[1, 2], [3, 2]][rank]
    results["uneven"] = call(
        dist.all_to_all_single, new(sum(received)), mine(rank, device, 4), received, sizes
    )
    results["gather"] = call(dist.gather, pieces[0], None if rank else [new(3), new(3)], 0)
    results["scatter"] = call(dist.scatter, new(3), None if rank else pieces, 0)
    call(dist.barrier)
    return results


def views(rank, device):
    whole = mine(rank, device, 4, 3)
    dist.all_reduce(whole[1])
    dist.broadcast(whole[2:], 1)
    whole[0].mul_(2)
    turned = mine(rank, device, 2, 3).t()
    dist.all_reduce(turned)
    rows = torch.zeros(3, 2, device=device)
    dist.all_gather([rows[2], rows[0]], whole[0, :2])
    in_place = mine(rank, device, 6)
    dist.all_gather_into_tensor(in_place, in_place[3 * rank : 3 * rank + 3])
    bits = mine(rank, device, 4)
    dist.broadcast(bits.view(torch.uint8), 0)
    return whole, turned, rows, in_place, bits


def point_to_point(rank, device):
    other, x = 1 - rank, mine(rank, device, 3)
    source = dist.recv(x) if rank else dist.send(x, 1)
    # Each rank computes what it sends in the very tensor that it is receiving into.
    halo = mine(rank, device, 3, 4)
    receiving = dist.irecv(halo[0], other)
    halo[2].add_(halo[1] * 2)
    first = halo[2, 0].item()
    sending = dist.isend(halo[2], other)
    finish(receiving)
    finish(sending)
    swapped = torch.zeros(3, device=device)
    ops = [dist.P2POp(dist.irecv, swapped, other), dist.P2POp(dist.isend, x + rank, other)]
    for work in dist.batch_isend_irecv(ops):
        finish(work)
    return x, source, first, halo * 1, swapped


def functional(rank, device):
    import torch.distributed._functional_collectives as collectives

    group, x = dist.group.WORLD, mine(rank, device, 4, 2)
    leaf = ramp(2, 2).to(device).requires_grad_()
    gathered = collectives.all_gather_tensor_autograd(leaf * (rank + 1), 0, group)
    (gathered * x).sum().backward()
    results = [
        collectives.all_reduce(x, "sum", group),
        collectives.broadcast(x, 1, group),
        collectives.all_gather_tensor(x, 1, group),
        collectives.reduce_scatter_tensor(x, "avg", 0, group),
        collectives.all_to_all_single(x, None, None, group),
        *collectives.all_reduce_coalesced([x, x + 1], "max", group),
        *collectives.all_gather_into_tensor_coalesced([x, x + 1], group),
        *collectives.reduce_scatter_tensor_coalesced([x, x + 1], "sum", [0, 0], group),
    ]
    return [each + 1 for each in results], x, leaf.grad


def subgroups(rank, device):
    alone, both = dist.new_group([1]), dist.new_group([0, 1])
    x, y = mine(rank, device, 3), mine(rank, device, 2)
    if rank == 1:
        dist.all_reduce(x, group=alone)
    works = [dist.all_reduce(x, group=both, async_op=True), dist.all_reduce(y, async_op=True)]
    for work in reversed(works):
        finish(work)
    return x, y


def asynchronous(rank, device):
    x, y = mine(rank, device, 3), mine(rank, device, 3)
    doubled = dist.all_reduce(x, async_op=True).get_future().then(lambda f: f.value()[0] * 2)
    polled = dist.all_reduce(y, async_op=True)
    while not polled.is_completed():
        time.sleep(0.001)
    finish(polled)
    return each_collective(rank, device, async_op=True), doubled.wait(), y, polled.result()


def in_inference_mode(rank, device):
    x = mine(rank, device, 2, 3)
    with torch.inference_mode():
        results = each_collective(rank, device), views(rank, device)
    dist.all_reduce(x)
    return results, x


def compare(rank, program):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert_same(globals()[program](rank, LAZY), globals()[program](rank, CPU))
    assert not fallbacks()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "program",
    [
        each_collective, views, point_to_point, functional, subgroups, asynchronous,
        in_inference_mode,
    ],
)  # fmt: skip
def test_collectives_match_eager(ranks, program, backend):
    ranks.run(compare, program.__name__, backend=backend)


def signal(rank, sender):
    """Goes round the collectives' queue, so it orders the two ranks whatever they have pending."""
    (dist.send if rank == sender else dist.recv)(torch.zeros(1), 1 - rank, tag=7)


def run_ahead(rank):
    x, kept = mine(rank, LAZY, 3), mine(rank, LAZY, 3)
    out = torch.empty(6, device=LAZY)
    if rank == 1:
        signal(rank, sender=0)
    dist.all_reduce(x)
    work = dist.all_gather_into_tensor(out, kept, async_op=True)
    finish(work)
    kept.mul_(0)  # Donated, while its old value has yet to be sent.
    mark_step()
    later = x * 2
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(datetime.timedelta(milliseconds=5))
        signal(rank, sender=0)
    assert_same(later, (mine(0, CPU, 3) + mine(1, CPU, 3)) * 2)
    assert_same(out, torch.cat([mine(0, CPU, 3), mine(1, CPU, 3)]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_goes_on_before_the_other_has_joined(ranks, backend):
    ranks.run(run_ahead, backend=backend)


def compile_a_collective(rank):
    import torch.distributed._functional_collectives as collectives

    def total(x):
        return collectives.all_reduce(x, "sum", dist.group.WORLD) * 2

    compiled = torch.compile(total, backend="lazy", fullgraph=True)
    for _ in range(2):
        assert_same(compiled(mine(rank, LAZY, 3)), total(mine(rank, CPU, 3)))
    assert count("Collective") == 2


def test_a_collective_under_torch_compile_is_sent_once_a_call(ranks):
    ranks.run(compile_a_collective)


def drop_results(rank):
    totals, buffers = [], []
    for step in range(3 * futures.MAX_OUTSTANDING):
        x = torch.full((2,), step, device=LAZY)
        dist.all_reduce(x)
        buffers.append(weakref.ref(buffer_of(x)))
        if rank == 1:
            totals.append(x[0].item())
        assert len(futures.outstanding) <= futures.MAX_OUTSTANDING + 1
    del x
    torch.lazy.synchronize()
    gc.collect()
    assert not any(each() for each in buffers)
    return totals, count("Collective")


def test_a_dropped_result_is_still_sent_once_and_then_freed(ranks):
    steps = 3 * futures.MAX_OUTSTANDING
    assert ranks.run(drop_results) == [([], steps), (list(range(0, 2 * steps, 2)), steps)]


def reduce_in_place(rank):
    x = mine(rank, LAZY, 4)
    mark_step()
    address = buffer_of(x).data.data_ptr()
    dist.all_reduce(x)
    x.cpu()
    assert buffer_of(x).data.data_ptr() == address


def test_a_whole_tensor_is_reduced_without_a_copy(ranks):
    ranks.run(reduce_in_place)


def reduce_a_column_then_grow(rank):
    x, y = mine(rank, LAZY, 3, 2), mine(rank, LAZY, 2)
    dist.all_reduce(x[:, 1])
    dist.all_reduce(y)
    y.resize_(4)
    expected = mine(rank, CPU, 3, 2)
    expected[:, 1] = (mine(0, CPU, 3, 2) + mine(1, CPU, 3, 2))[:, 1]
    assert_same((x, y[:2]), (expected, mine(0, CPU, 2) + mine(1, CPU, 2)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_and_resized_operands(ranks, backend):
    ranks.run(reduce_a_column_then_grow, backend=backend)


def send_poison(rank):
    x = mine(rank, LAZY, 3)[torch.tensor([0, 9 if rank else 1], device=LAZY)]
    if rank == 0:
        dist.all_reduce(x)
        assert x.isnan().all()
    else:
        with pytest.warns(UserWarning, match=r"(?s)sent NaN.*out of bounds"):
            dist.all_reduce(x)
        for _ in range(2):
            with pytest.raises(IndexError, match="out of bounds"):
                x.cpu()
    dist.broadcast(x.fill_(5) if rank == 0 else x, 0)
    assert x.tolist() == [5, 5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_with_poisoned_data_still_takes_part(ranks, backend):
    ranks.run(send_poison, backend=backend)


def make_bad_calls(rank):
    x = mine(rank, LAZY, 3)
    with pytest.raises(RuntimeError, match=r"same device.*lazy:0 and cpu"):
        dist.all_gather_into_tensor(torch.zeros(6), x)
    out = torch.ones(5, device=LAZY)
    with pytest.raises(RuntimeError, match="size"):
        dist.all_gather_into_tensor(out, x)
    assert_same((x, out, count("Collective")), (mine(rank, CPU, 3), torch.ones(5), 0))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_call_raises_and_loses_nothing(ranks, backend):
    ranks.run(make_bad_calls, backend=backend)


def time_out(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=1))
    x = mine(rank, LAZY, 3)
    if rank == 0:
        dist.all_reduce(x, group=group)
        with pytest.raises(RuntimeError, match=r"(?s)Timed out.*allreduce_.*test_collectives"):
            x.cpu()
    signal(rank, sender=0)


def test_a_silent_rank_gives_an_error_after_the_timeout(ranks):
    ranks.run(time_out)


def outlive_the_other(rank):
    dist.barrier()
    if rank == 1:
        os._exit(1)
    x, unrelated = mine(rank, LAZY, 3), mine(rank, LAZY, 2)
    with pytest.raises(RuntimeError, match="raised by c10d::allreduce_"):
        dist.all_reduce(x)
        x = x + 1
        mark_step()
    with pytest.raises(RuntimeError, match="raised by c10d::allreduce_"):
        x.cpu()
    # Even a program that never looks at a result hears of it.
    with pytest.raises(RuntimeError, match="raised by c10d::allreduce_"):
        for _ in range(2 * futures.MAX_OUTSTANDING):
            dist.all_reduce(torch.ones(1, device=LAZY))
    futures.outstanding.clear()
    return unrelated.tolist()


def test_a_dead_rank_gives_the_other_an_error(ranks):
    assert ranks.run(outlive_the_other, may_die=True) == [mine(0, CPU, 2).tolist(), None]


def leave_at_once(rank):
    x = mine(rank, LAZY, 3)
    if rank == 1:
        time.sleep(0.2)
    dist.broadcast(x, 0)
    if rank == 0:
        group = weakref.ref(dist.group.WORLD)
        dist.destroy_process_group()
        assert group(), "whoever frees it now may deadlock with gloo's threads"
        os._exit(0)
    return x.tolist()


def test_destroying_the_group_finishes_its_collectives(ranks):
    assert ranks.run(leave_at_once, may_die=True) == [None, mine(0, CPU, 3).tolist()]


def test_import_needs_no_distributed_and_loads_no_sharding():
    assert torch_lazy.integrations.collectives
    run_script("""
        import sys, torch
        torch.distributed.is_available = lambda: False
        import torch_lazy
        assert (torch.ones(2, device="lazy") + 1).tolist() == [2, 2]
        assert "torch_lazy._torch.distributed" not in sys.modules
        torch.distributed.is_available = lambda: True
        torch_lazy.integrations.install()
        assert not {"torch.distributed.fsdp", "torch.distributed.tensor"} & set(sys.modules)
    """)


def test_a_coalesced_send_keeps_its_copy_until_the_batch_has_ended(monkeypatch):
    """As NCCL does, the stand-in gives no work for a call in a batch, and keeps no tensor."""
    sent, work = [], mock.Mock(**{"is_completed.return_value": False})
    monkeypatch.setattr(
        collectives, "op_named", lambda _: lambda tensors, *_: sent.append(weakref.ref(*tensors))
    )
    monkeypatch.setattr(collectives.distributed, "unbox_work", lambda boxed: None)
    batches.start()
    collectives._collective("send", [ramp(3).to(LAZY) + 1], None, 1, 0)
    batches.end(work)
    futures.make_room()
    assert_same(sent[0](), ramp(3) + 1)
    work.is_completed.return_value = True
    futures.make_room()
    assert work.wait.called and sent[0]() is None


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_is_saved_on_a_machine_that_has_a_gpu(monkeypatch, tmp_path):
    import torch.distributed.checkpoint as dcp

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(dcp.filesystem, "_get_device_module", lambda _: mock.MagicMock())
    dcp.save({"x": ramp(3).to(LAZY) + 1}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load(state := {"x": torch.zeros(3)}, checkpoint_id=tmp_path, no_dist=True)
    assert_same(state["x"], ramp(3) + 1)
