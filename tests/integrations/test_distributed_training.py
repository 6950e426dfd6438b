"""DDP, FSDP2, DTensor and checkpoints. Each function that takes `rank` runs in two processes."""

import contextlib
import os
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import CPU, LAZY, CheckingBackend, assert_same, count, fallbacks, ramp, use
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_lazy
from torch_lazy import mark_step
from torch_lazy.runtime import cuts
from torch_lazy.runtime.compile import policy
from torch_lazy.trace.storage.buffer import buffer_of

BACKENDS = ["checking", "owning"]
STEPS = 4


class Net(nn.Module):
    """It has buffers of two dtypes, sizes that two ranks do not divide, and a head to leave out."""

    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm1d(7, affine=False)
        self.body = nn.Sequential(nn.Linear(4, 7, bias=False), norm, nn.Dropout(0.2))
        self.heads = nn.ModuleList([nn.Linear(7, 3, bias=False), nn.Linear(7, 3, bias=False)])

    def forward(self, x, heads=(0, 1)):
        features = self.body(x)
        return sum(self.heads[i](features) for i in heads)


def loss_of(model, device, *args):
    x, labels = torch.randn(8, 4).to(device), torch.randint(3, (8,)).to(device)
    return nn.functional.cross_entropy(model(x, *args).float(), labels)


def train(model, device, steps=STEPS, backward=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        backward(step) if backward else loss_of(model, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()


def ddp(rank, device, variant):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    torch.manual_seed(rank)  # So that the first weights have to be broadcast.
    model = DistributedDataParallel(
        Net().to(device),
        bucket_cap_mb=1e-4,
        find_unused_parameters=variant == "unused",
        gradient_as_bucket_view=variant == "views",
        static_graph=variant == "static",
    )
    if variant == "hook":
        model.register_comm_hook(None, allreduce_hook)

    def backward(step):
        if variant == "no_sync":
            with model.no_sync():
                loss_of(model, device).backward()
        heads = [(0, 1), (0,), (rank,)][step % 3] if variant == "unused" else (0, 1)
        loss = loss_of(model, device, heads)
        if variant == "uneven" and rank == 0:
            loss.item()
        loss.backward()

    if variant == "uneven" and rank == 1:
        use("interpreter")
    with model.join() if variant == "join" else contextlib.nullcontext():
        train(model, device, STEPS - rank * (variant == "join"), backward)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    both = [torch.empty_like(weights), torch.empty_like(weights)]
    dist.all_gather(both, weights)
    # Compiled code may round the optimizer's update otherwise than the interpreter does.
    assert_same(*both, rtol=0, atol=5e-7 if variant == "uneven" else 0)
    return model.state_dict()


def shard(model, mesh=None, **options):
    from torch.distributed.fsdp import fully_shard

    for part in (model.body[0], model):
        fully_shard(part, mesh=mesh, **options)
    return model


def mesh_on(device, *shape, names=None):
    return dist.device_mesh.init_device_mesh(device.type, shape or (2,), mesh_dim_names=names)


def whole(state):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def fsdp(rank, device, variant):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    torch.manual_seed(0)
    if variant == "meta":
        with torch.device("meta"):
            model = shard(Net(), mesh_on(device))
        model.to_empty(device=device)
        with warnings.catch_warnings(action="ignore"):
            for each in model.modules():
                getattr(each, "reset_parameters", bool)()
    elif variant == "broadcast":
        from torch.distributed.checkpoint import state_dict

        model = shard(Net(), mesh_on(device))
        options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state_dict.set_model_state_dict(model, {} if rank else Net().state_dict(), options=options)
    elif variant == "hybrid":
        model = shard(Net(), mesh_on(device, 2, 1, names=("replicate", "shard")))
    elif variant == "mixed":
        model = Net()
        model.body[1] = nn.Identity()
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = shard(model, mesh_on(device), mp_policy=policy)
    elif variant == "no_mesh":
        model = shard(Net().to(device), mesh_on(CPU) if device == CPU else None)
    else:
        model = shard(Net(), mesh_on(device))
    assert all(each.to_local().device.type == device.type for each in model.parameters())
    torch.manual_seed(rank)

    def backward(step):
        if variant == "no_sync":
            model.set_requires_gradient_sync(False)
            loss_of(model, device).backward()
            model.set_requires_gradient_sync(True)
        loss = loss_of(model, device)
        if variant == "uneven" and rank == 0:
            loss.item()
        loss.backward()
        if variant == "clipped":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    if variant == "uneven" and rank == 1:
        use("interpreter")
    train(model, device, 3, backward)
    return whole(model.state_dict())


def dtensor(rank, device, variant):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

    torch.manual_seed(0)
    mesh = mesh_on(device)
    a = distribute_tensor(ramp(5, 4), mesh, [Shard(1)])
    b = distribute_tensor(ramp(4, 6), mesh, [Shard(0)])
    moved = [(a @ b).redistribute(mesh, [each]) for each in (Replicate(), Shard(0))]
    moved.append(b.redistribute(mesh, [Shard(1)]))
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3)).to(device)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train(parallel.parallelize_module(model, mesh, plan), device, 2)
    return [each.to_local() + 0 for each in moved], whole(model.state_dict())


def compare(rank, program, variant):
    expected = globals()[program](rank, CPU, variant)
    assert_same(globals()[program](rank, LAZY, variant), expected)
    assert not fallbacks()


def cases(everywhere, once):
    pairs = [(variant, backend) for variant in everywhere for backend in BACKENDS]
    return pairs + [(variant, "interpreter") for variant in once]


@pytest.mark.parametrize(
    ("variant", "backend"),
    cases(["uneven"], ["no_sync", "unused", "views", "static", "hook", "join"]),
)
def test_ddp_reaches_eagers_weights(ranks, variant, backend):
    ranks.run(compare, "ddp", variant, backend=backend)


def ddp_with_device_ids(rank):
    def gradients(device, **placement):
        torch.manual_seed(rank)
        model = DistributedDataParallel(Net().to(device), **placement)
        output = model(torch.randn(8, 4))  # DDP moves it to the device that it was given.
        output.square().sum().backward()
        assert output.device.type == device.type
        return [each.grad for each in model.parameters()]

    expected = gradients(CPU)
    for named in (LAZY, "lazy", "lazy:0", 0):
        assert_same(gradients(LAZY, device_ids=[named]), expected)
    assert_same(gradients(LAZY, device_ids=[0], output_device=LAZY), expected)
    with pytest.raises(RuntimeError, match="there is no device lazy:1"):
        gradients(LAZY, device_ids=["lazy:1"])
    with pytest.raises(ValueError, match="Expected a non cpu device"):
        gradients(LAZY, device_ids=[CPU])


def test_ddp_takes_the_lazy_device_as_its_device_id(ranks):
    ranks.run(ddp_with_device_ids)


@pytest.mark.parametrize(
    ("variant", "backend"),
    cases(["uneven"], ["no_sync", "clipped", "meta", "broadcast", "hybrid", "mixed", "no_mesh"]),
)
def test_fsdp_reaches_eagers_weights(ranks, variant, backend):
    ranks.run(compare, "fsdp", variant, backend=backend)


def test_dtensor_and_tensor_parallelism_match_eager(ranks):
    ranks.run(compare, "dtensor", None)


def count_steady_graphs(rank, options):
    if options is None:
        model = shard(Net(), mesh_on(LAZY))
    else:
        model = DistributedDataParallel(Net().to(LAZY), **options)
    use("interpreter")  # The first steps' graphs never come again.
    train(model, LAZY, 2)
    use("checking")
    train(model, LAZY, 1)
    torch_lazy.metrics.reset()
    with torch_lazy.strict():
        train(model, LAZY, 1)
    assert count("ExecuteInterpreted") == count("BackendCompile") == 0
    buckets = options is not None and len(model.reducer._get_zeros_like_grad_buckets())
    return count("ExecuteCompiled"), buckets


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 1e-4}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": 1}],
    ids=str,
)
def test_a_ddp_step_settles_on_a_graph_for_each_bucket_and_one_more(ranks, options):
    for graphs, buckets in ranks.run(count_steady_graphs, options):
        assert graphs == buckets + 1
        assert (buckets > 1) == ("bucket_cap_mb" in options)


def test_an_fsdp_step_settles(ranks):
    # Two groups: at most a graph before each gather and each reduction, and the optimizer's.
    for graphs, _ in ranks.run(count_steady_graphs, None):
        assert graphs <= 6


class Stored(torch_lazy.Backend):
    """Local to the ranks, and so compiled on a thread of theirs, with no worker to start."""

    def compile(self, graph):
        return graph.to_fx()

    def serialize(self, executable):
        return b"fx"

    def deserialize(self, payload, graph):
        return graph.to_fx()


def compile_together(rank):
    torch_lazy.register_backend("stored", lambda: Stored())
    model = DistributedDataParallel(nn.Linear(4, 3).to(LAZY))
    use("stored", compile="background")
    train(model, LAZY, 4)
    dist.barrier()
    torch_lazy.wait_compiles()
    compiles, interpreted = count("BackendCompile"), count("ExecuteInterpreted")
    train(model, LAZY, 1)
    assert (count("ExecuteCompiled"), count("ExecuteInterpreted")) == (2, interpreted)
    assert compiles + count("DiskCacheHit") == 2
    return compiles


def test_ranks_compile_each_graph_once_between_them(ranks):
    assert sum(ranks.run(compile_together)) == 2


def ddp_in_regions(rank, device):
    torch.manual_seed(0)
    layers = (x for _ in range(48) for x in (nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()))
    model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(4, 3)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, eps=1e-3)
    torch.manual_seed(rank)
    train(model, device, 4, optimizer=optimizer)
    torch_lazy.wait_compiles()
    torch_lazy.metrics.reset()
    train(model, device, 2, optimizer=optimizer)
    return model.state_dict()


def compare_in_regions(rank, name="regional"):
    regional = type("Regional", (CheckingBackend,), {"accepts_regions": True})
    torch_lazy.register_backend("regional", lambda: regional())
    use(name, compile="background")
    with mock.patch.object(policy, "MANY_OPS", 0):
        wanted, got = (ddp_in_regions(rank, device) for device in (CPU, LAZY))
    assert_same(got, wanted, rtol=0, atol=2e-6)
    assert count("ExecuteCompiled") == 4 and not count("ExecuteMixed") + count("ExecuteInterpreted")
    graphs = sorted(cuts.cache.entries(), key=lambda each: each.last_used)[-2:]
    assert all(x.schedule.distinct_ops < len(x.lines) / 2 and not x.executables() for x in graphs)


def test_ddp_reaches_eagers_weights_in_regions(ranks):
    ranks.run(compare_in_regions)


def free_gathered_parameters(rank):
    model = shard(Net(), mesh_on(LAZY))
    gathered = []
    model.body[0].register_forward_pre_hook(lambda layer, _: gathered.append(layer.weight))
    train(model, LAZY, 1)
    assert gathered[0].shape == (7, 4)
    assert buffer_of(gathered[0]).layout.nbytes == 0


def test_fsdp_frees_what_it_gathers(ranks):
    ranks.run(free_gathered_parameters)


def train_on_a_bad_label(rank):
    model = DistributedDataParallel(nn.Linear(4, 3).to(LAZY))
    train(model, LAZY, 2)
    before = model.module.weight.detach().cpu()
    labels = torch.tensor([0, 9 * rank], device=LAZY)

    def backward(step):
        nn.functional.cross_entropy(model(ramp(2, 4).to(LAZY)), labels).backward()

    with pytest.warns(UserWarning, match="sent NaN") if rank else contextlib.nullcontext():
        train(model, LAZY, 1, backward)
    if rank == 0:
        assert model.module.weight.isnan().all()
    else:
        with pytest.raises(IndexError, match="out of bounds"):
            model.module.weight.cpu()
        assert_same(model.module.weight, before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_label_on_one_rank_neither_hangs_nor_passes_for_a_gradient(ranks, backend):
    ranks.run(train_on_a_bad_label, backend=backend)


def train_from_checkpoint(rank, folder, device, sharded, steps, killed=False):
    """Load the folder's checkpoint if there is one, train, and save one if there was none."""
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    resumes = (folder / ".metadata").exists()
    dist.barrier()
    torch.manual_seed(resumes)
    model = Net().to(device)
    model.body[1] = nn.Identity()  # Each rank's statistics would differ.
    model = shard(model, mesh_on(device)) if sharded else DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def backward(step):
        torch.manual_seed(2 * step + rank)
        loss_of(model, device).backward()

    if resumes:
        checkpoint.load(loaded := state(), checkpoint_id=folder)
        weights, moments = loaded["model"], loaded["optimizer"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    else:
        train(model, device, 2, backward, optimizer)
        if sharded:
            checkpoint.save(state(), checkpoint_id=folder)
        else:
            checkpoint.async_save(state(), checkpoint_id=folder).result()
        dist.barrier()
    if killed and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="c10d::") if killed else contextlib.nullcontext():
        train(model, device, steps, lambda step: backward(2 + step), optimizer)
    if killed:
        os._exit(1)
    return {name: x.tolist() for name, x in whole(model.state_dict()).items()}


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_a_killed_job_goes_on_from_its_checkpoint(get_ranks, tmp_path, sharded):
    ranks = get_ranks()
    expected, _ = ranks.run(train_from_checkpoint, tmp_path / "cpu", CPU, sharded, 2)
    ranks.run(train_from_checkpoint, tmp_path, LAZY, sharded, 2, True, may_die=True)
    assert not ranks.is_sound
    ranks = get_ranks()
    # Either device loads the other's checkpoint.
    for folder, device in [(tmp_path, LAZY), (tmp_path, CPU), (tmp_path / "cpu", LAZY)]:
        for actual in ranks.run(train_from_checkpoint, folder, device, sharded, 2):
            assert_same(actual, expected, rtol=1e-5, atol=1e-6)
