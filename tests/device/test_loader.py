"""`DeviceLoader`."""

import collections
import dataclasses
import itertools
import threading
import types

import pytest
import torch
from helpers import assert_matches_eager, count, ramp
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from torch_lazy import DeviceLoader


def threads():
    return [each for each in threading.enumerate() if each.name == "DeviceLoader"]


def test_it_gives_a_shuffled_loaders_batches_and_marks_a_step_after_each():
    def program(device):
        loader = DataLoader(ramp(10, 3), batch_size=3, shuffle=True)
        loader = DeviceLoader(loader) if device.type == "lazy" else loader
        assert len(loader) == 4
        return [x.to(device) + torch.rand(3, device=device) for _ in range(2) for x in loader]

    assert_matches_eager(program)
    assert count("MarkStep") == 8 and not threads() and not [*DeviceLoader([])]


def test_nested_batches_keep_their_types_and_the_originals_stay():
    x, pair = ramp(2), collections.namedtuple("Pair", "first second")
    record = dataclasses.make_dataclass("Record", ["value"], frozen=True)
    batch = {
        "a": [pair(x, "text"), record(x)],
        "b": collections.UserDict(c=x),
        "d": pack_sequence([x]),
    }
    (got,) = DeviceLoader([batch])
    moved = got["a"][0].first, got["a"][1].value, got["b"]["c"], got["d"].data
    assert all(each.device.type == "lazy" and torch.equal(each.cpu(), x) for each in moved)
    assert got["a"][0].second == "text" and got["d"].batch_sizes.is_cpu and batch["b"]["c"] is x


def test_other_containers_are_moved_too():
    x, rows = ramp(2), type("Rows", (list,), {})
    batch = rows([x]), types.MappingProxyType({"x": x}), types.SimpleNamespace(x=x)
    ((first, second, third),) = DeviceLoader([batch])
    assert {each.device.type for each in (first[0], second["x"], third.x)} == {"lazy"}
    assert type(first) is rows and batch[0][0] is x


def test_it_has_the_loaders_attributes_and_the_callers_grad_mode():
    assert DeviceLoader(DataLoader(range(5))).dataset == range(5)
    with torch.no_grad():
        assert not any(DeviceLoader(torch.is_grad_enabled() for _ in range(3)))
    assert all(DeviceLoader(torch.is_grad_enabled() for _ in range(3)))


def test_it_loads_ahead_by_at_most_its_prefetch_and_ends_its_thread_on_a_break():
    loaded, is_full = [], threading.Event()

    def endless():
        for number in itertools.count():
            loaded.append(number)
            if number == 3:
                is_full.set()
            yield ramp(2)

    for _ in DeviceLoader(endless(), prefetch=3):
        assert is_full.wait(60) and threads()
        break
    assert loaded == [0, 1, 2, 3] and not threads()


def test_the_loaders_error_comes_after_the_batches_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(DeviceLoader(torch.tensor(6 // x) for x in (3, 2, 0, 1)))
    assert seen == [2, 3] and not threads()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="prefetch"):
        DeviceLoader([], prefetch=0)
    with pytest.raises(ValueError, match="expected a lazy device"):
        DeviceLoader([], "cpu")
