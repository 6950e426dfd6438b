"""torch.save and torch.load, pickle, copies and safetensors."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from helpers import CPU, LAZY, CheckingBackend, assert_same, ramp, run_script, use
from torch import nn

import torch_lazy


def aliased(device):
    base = ramp(3, 4).to(device) * 2
    return {
        "base": base, "row": base[1], "transposed": base.t(), "again": base,
        "others": [
            base > 0, base.bfloat16()[:, ::2], base.sum(), base[:0].clone(), base.long(),
            torch.complex(base, base).conj(), base.to(torch.uint16), nn.Parameter(base + 1),
        ],
    }  # fmt: skip


def assert_faithful(loaded, device):
    expected = aliased(CPU)
    for each in (loaded, expected):
        each["row"].add_(100)
    assert_same(loaded, expected)
    assert loaded["again"] is loaded["base"]
    assert loaded["transposed"].stride() == (1, 4)
    assert isinstance(loaded["others"][-1], nn.Parameter) and loaded["others"][-1].requires_grad
    assert {each.device.type for each in [loaded["base"], *loaded["others"]]} == {device.type}


@pytest.mark.parametrize(
    ("source", "location", "target"),
    [(LAZY, None, LAZY), (LAZY, "cpu", CPU), (CPU, "lazy", LAZY), (CPU, {"cpu": "lazy:0"}, LAZY)],
)
@pytest.mark.parametrize("form", ["zip", "mmap", "legacy", "any pickle"])
def test_save_and_load(backend, tmp_path, source, location, target, form):
    saved, path = aliased(source), tmp_path / "saved.pt"
    if form == "legacy":
        saved["others"][-2] = saved["others"][-2].long()  # That format has no uint16.
    torch.save(saved, path, _use_new_zipfile_serialization=form != "legacy")
    loaded = torch.load(path, location, mmap=form == "mmap", weights_only=form != "any pickle")
    if form == "legacy":
        loaded["others"][-2] = loaded["others"][-2].to(torch.uint16)
    assert_faithful(loaded, target)


def test_deepcopy_keeps_aliasing_and_leaves_the_original(backend):
    original = aliased(LAZY)
    assert_faithful(copy.deepcopy(original), LAZY)
    assert_same(original, aliased(CPU))


def test_deepcopy_keeps_gradients_and_attributes(backend):
    x = ramp(3).to(LAZY).requires_grad_()
    x.square().sum().backward()
    x.note = ["kept"]
    y = copy.deepcopy(x)
    assert y.requires_grad and y.is_leaf and y.note == x.note and y.note is not x.note
    x.grad.zero_()
    assert_same(y.grad, ramp(3) * 2)


def test_shallow_copy_shares_and_pickle_does_not(backend):
    x = ramp(2, 3).to(LAZY) + 1
    shared, pickled = copy.copy(x), pickle.loads(pickle.dumps(x[:, 1]))
    x.zero_()
    assert pickled.device == x.device
    assert_same((shared, pickled), (torch.zeros(2, 3), ramp(2, 3)[:, 1] + 1))


def test_training_resumes_from_a_checkpoint(backend):
    def start():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(LAZY)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(ramp(4, 3).to(LAZY)).sin().sum().backward()
        optimizer.step()
        return model.state_dict()

    first, second, file = start(), start(), io.BytesIO()
    step(*first)
    torch.save([each.state_dict() for each in first], file)
    file.seek(0)
    for each, state in zip(second, torch.load(file), strict=True):
        each.load_state_dict(state)
    assert_same(step(*second), step(*first))


def test_loaded_tensor_enters_graphs_in_its_own_type():
    use("checking")
    loaded = pickle.loads(pickle.dumps(ramp(2, 3).to(LAZY)))
    torch_lazy.mark_step()
    loaded.add_(loaded.sin())
    torch_lazy.mark_step()
    assert [(x.dtype, x.shape) for x in CheckingBackend.graphs[-1].inputs] == [
        (torch.float32, (2, 3))
    ]


def test_state_dict_opens_without_torch_lazy(tmp_path):
    layer = nn.Linear(2, 2).to(LAZY)
    nn.init.constant_(layer.weight, 3.0)
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    source = """
        import os, sys, torch
        state = torch.load(os.environ["STATE"], map_location="cpu")
        assert "torch_lazy" not in sys.modules
        print(state["weight"].sum().item())
    """
    assert run_script(source, STATE=str(tmp_path / "state.pt")).stdout == "12.0\n"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_module_is_saved_from_the_device_and_loads_on_the_cpu():
    layer, file = nn.Linear(3, 2).to(LAZY), io.BytesIO()
    torch.jit.save(torch.jit.script(layer), file)
    file.seek(0)
    assert_same(torch.jit.load(file, map_location="cpu").state_dict(), layer.state_dict())


def test_safetensors_finds_tied_weights_and_only_those(backend, tmp_path):
    def tied(device):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5))
        model[2].weight = model[0].weight
        return model.to(device)

    saved, restored, path = tied(LAZY), tied(LAZY), tmp_path / "model.safetensors"
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file(saved.state_dict(), path)
    safetensors.torch.save_model(saved, path)
    assert len(safetensors.torch.load_file(path)) == 4
    safetensors.torch.load_model(restored, path)
    assert_same(restored.state_dict(), saved.state_dict())
