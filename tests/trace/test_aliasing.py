"""Random programs of views, writes, rebinding, deletions, reads and cuts, beside eager.

Values are small whole numbers, so every backend must give exactly eager's bits.
"""

import os

import pytest
import torch
from helpers import LAZY, use
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from torch_lazy import mark_step
from torch_lazy.runtime.cache import graphs

picks = st.integers(0, 99)
small = st.integers(0, 3)


def some_dim(x, n):
    return n % max(x.dim(), 1)


def restride(x, a, b):
    return x.as_strided((a + 1, 2), (b, 1), a)


VIEWS = [
    lambda x, a, b: x.transpose(some_dim(x, a), some_dim(x, b)),
    lambda x, a, b: x.t(),
    lambda x, a, b: x.select(some_dim(x, a), b),
    lambda x, a, b: x[a :: b + 1],
    lambda x, a, b: x[..., a : a + b],
    lambda x, a, b: x.view(-1),
    lambda x, a, b: x.view(a + 1, -1),
    lambda x, a, b: x.unsqueeze(0).expand(a + 1, *x.shape),
    lambda x, a, b: x.unfold(some_dim(x, a), 2, b + 1),
    lambda x, a, b: x.diagonal(a - 1),
    lambda x, a, b: x.data,
    restride,
]

# Reinterpreting between integer types keeps every bit pattern meaningful.
DTYPES = [torch.int32, torch.int16, torch.int64, torch.uint8]

PURE = [
    lambda x, y, n: x + y,
    lambda x, y, n: x - y,
    lambda x, y, n: y - x,
    lambda x, y, n: x * n,
    lambda x, y, n: x.clone(),
    lambda x, y, n: x.flip(some_dim(x, n)),
    lambda x, y, n: x.sum(some_dim(x, n)),
    lambda x, y, n: torch.cat([x, y]),
    lambda x, y, n: x.reshape(-1),
]

WRITES = [
    lambda x, y, n: x.add_(n),
    lambda x, y, n: x.fill_(n),
    lambda x, y, n: x.add_(y),
    lambda x, y, n: x.copy_(y),
    lambda x, y, n: x.copy_(x.flip(some_dim(x, n))),
    lambda x, y, n: x.masked_fill_(x % 2 == 0, n),
    lambda x, y, n: torch.sub(y, n, out=x) if x.shape == y.shape else None,
    lambda x, y, n: x[1:].add_(x[:-1].clone()),
    lambda x, y, n: x[..., 0].add_(x[..., -1]),
]


def resize(x, shape):
    before = x.untyped_storage().nbytes()
    x.resize_(shape)
    whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
    whole[before:] = 0  # New memory is uninitialised.


class Aliasing(RuleBasedStateMachine):
    """Keeps the same list of tensors on both devices."""

    @initialize(
        shapes=st.lists(
            st.sampled_from([(4, 4), (3, 4), (2, 3, 2), (4,), ()]), min_size=2, max_size=3
        )
    )
    def start(self, shapes):
        self.sides = [], []
        for shape in shapes:
            self.upload(shape)

    def upload(self, shape):
        data = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
        data = data * 3 + 7 * len(self.sides[0])
        self.sides[0].append(data)
        self.sides[1].append(data.to(LAZY))

    def both(self, action, *positions, keep=True):
        """Apply to both sides. Where eager refuses, so must the device, and at the call."""
        outcomes = []
        for side in self.sides:
            try:
                outcomes.append(action(*(side[i % len(side)] for i in positions)))
            except (RuntimeError, IndexError) as error:
                outcomes.append(type(error))
        if any(isinstance(outcome, type) for outcome in outcomes):
            assert outcomes[0] is outcomes[1]
        elif keep:
            for side, outcome in zip(self.sides, outcomes, strict=True):
                side.append(outcome)

    @rule(i=picks, view=st.sampled_from(VIEWS), a=small, b=small)
    def view(self, i, view, a, b):
        self.both(lambda x: view(x, a, b), i)

    @rule(i=picks, dtype=st.sampled_from(DTYPES))
    def view_as_dtype(self, i, dtype):
        self.both(lambda x: x.view(dtype), i)

    @rule(i=picks, j=picks, op=st.sampled_from(PURE), n=small)
    def compute(self, i, j, op, n):
        self.both(lambda x, y: op(x, y, n), i, j)

    @rule(i=picks, j=picks, op=st.sampled_from(WRITES), n=small)
    def write(self, i, j, op, n):
        self.both(lambda x, y: op(x, y, n), i, j, keep=False)

    @rule(i=picks, view=st.sampled_from(VIEWS), b=small, op=st.sampled_from(WRITES))
    def write_through_a_moving_window(self, i, view, b, op):
        for a in range(3):
            self.both(lambda x: op(view(x, a, b), view(x, a, b) + 1, a), i, keep=False)  # noqa: B023
            mark_step()

    @rule(i=picks, j=picks, op=st.sampled_from(PURE[:2]))
    def same_op_wired_both_ways(self, i, j, op):
        for wired in (lambda x, y: op(x, y, 0), lambda x, y: op(y, x, 0)):
            mark_step()
            self.both(lambda x, y, wired=wired: wired(x * 2, y * 2), i, j)
        mark_step()

    @rule(i=picks, j=picks)
    def assign_data(self, i, j):
        self.both(lambda x, y: setattr(x, "data", y), i, j, keep=False)

    @rule(i=picks, j=picks)
    def set_(self, i, j):
        self.both(lambda x, y: x.set_(y), i, j, keep=False)

    @rule(i=picks, shape=st.sampled_from([(2,), (3, 3), (5, 4), (0,)]))
    def resize_(self, i, shape):
        self.both(lambda x: resize(x, shape), i, keep=False)

    @rule(i=picks)
    def delete(self, i):
        if len(self.sides[0]) > 1:
            for side in self.sides:
                del side[i % len(side)]

    @rule()
    def cut(self):
        mark_step()

    @rule(i=picks)
    def read(self, i):
        eager, lazy = (side[i % len(side)] for side in self.sides)
        assert (lazy.dtype, lazy.shape) == (eager.dtype, eager.shape)
        assert (lazy.stride(), lazy.storage_offset()) == (eager.stride(), eager.storage_offset())
        assert lazy.tolist() == eager.tolist()

    def teardown(self):
        for i in range(len(getattr(self, "sides", [[]])[0])):
            self.read(i)


def run_programs(count, phases=tuple(Phase)):
    count *= int(os.environ.get("ALIASING_SCALE", "1"))
    options = settings(
        max_examples=count,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=phases,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Aliasing, settings=options)


@pytest.mark.parametrize(
    ("name", "programs"),
    [
        ("interpreter", 150),
        ("checking", 80),
        ("torchscript", 60),
        ("xla", 15),
        pytest.param("inductor", 4, marks=pytest.mark.slow),
    ],
)
def test_random_programs_match_eager(name, programs):
    use(name)
    run_programs(programs)


def test_the_programs_catch_a_key_that_ignores_wiring(monkeypatch):
    def careless_key(code, executor_key):
        return tuple(item for item in code if not isinstance(item, int))

    monkeypatch.setattr(graphs, "key_of", careless_key)
    with pytest.raises((AssertionError, BaseExceptionGroup)):
        run_programs(150, phases=[Phase.generate])
