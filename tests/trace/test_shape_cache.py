"""Shapes that follow from a cached rule are eager's, strides and errors included."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import LAZY

from torch_lazy.trace.ops import shape_inference

CALLS = {
    "add": ("abc abc", torch.add),
    "broadcast": ("a1c b1", torch.mul),
    "in place": ("abc bc", lambda x, y: x.sub_(y)),
    "where": ("abcd cd 1b1d", lambda x, y, z: torch.where(x > 0, y, z)),
    "cast": ("abcd", lambda x: x.double()),
    "contiguous": ("abc", lambda x: x.contiguous()),
    "sum": ("abc", lambda x: x.sum(1)),
    "keepdim": ("abcd", lambda x: x.mean((0, -1), keepdim=True)),
    "max": ("abc", lambda x: x.max(-1)),
    "softmax": ("abc", lambda x: x.softmax(1)),
    "mm": ("ab bc", torch.mm),
    "addmm": ("c ab bc", torch.addmm),
    "bmm": ("abc acd", torch.bmm),
    "cat": ("abcd aecd", lambda x, y: torch.cat([x, y], -3)),
    "layer_norm": ("abc c", lambda x, w: F.layer_norm(x, x.shape[-1:], w)),
    "embedding": ("ab cd", lambda i, w: F.embedding(i.long(), w)),
    "attention": ("abcd abed abed", F.scaled_dot_product_attention),
    "zeros": ("abc", lambda x: x.new_zeros(x.shape[::-1])),
}


def operands(letters, arrangement, sizes, device):
    """Each is permuted, and may have gaps, as `arrangement` decides."""
    made = []
    for word in letters.split():
        order = arrangement.sample(range(len(word)), len(word))
        gap = arrangement.choice([0, 0, 1])
        whole = torch.zeros([sizes[word[d]] + gap for d in order]).to(device)
        window = whole[tuple(slice(gap, None) for _ in word)]
        made.append(window.permute([order.index(d) for d in range(len(word))]))
    return made


def described(results):
    results = results if isinstance(results, tuple) else (results,)
    return [(x.dtype, x.shape, x.stride()) for x in results]


@pytest.mark.parametrize("name", CALLS)
def test_a_rule_gives_eagers_layout(name, monkeypatch):
    letters, call = CALLS[name]
    asked, note = [], shape_inference._note_results
    monkeypatch.setattr(shape_inference, "_note_results", lambda *args: asked.append(note(*args)))
    chooser = random.Random(0)

    def check(seed, sizes):
        ours, eagers = (
            call(*operands(letters, random.Random(seed), sizes, x)) for x in (LAZY, "cpu")
        )
        assert described(ours) == described(eagers), (seed, sizes)

    for seed in range(8):
        for _ in range(12):
            check(seed, {x: chooser.choice([1, 2, 3, 5, 6]) for x in "abcde"} | {"1": 1})
    check(0, dict(zip("1abcde", [1, 7, 8, 9, 10, 11], strict=True)))
    asked.clear()
    check(0, dict(zip("1abcde", [1, 12, 14, 13, 17, 15], strict=True)))
    assert not asked


def test_sizes_that_do_not_agree_are_still_refused_at_the_call():
    a, b = torch.ones(2, 3, device=LAZY), torch.ones(3, 4, device=LAZY)
    assert (a @ b).shape == (2, 4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ torch.ones(5, 4, device=LAZY)


def test_a_scalar_that_overflows_is_still_refused_for_a_new_size():
    torch.zeros(3, dtype=torch.int8, device=LAZY).fill_(1)
    with pytest.raises(RuntimeError, match="overflow"):
        torch.zeros(4, dtype=torch.int8, device=LAZY).fill_(1000)


def test_an_argument_that_happens_to_equal_a_size_is_not_taken_for_it():
    table = torch.nn.Embedding(16, 8).to(LAZY)
    for length in (16, 12):
        table(torch.arange(length, device=LAZY)).sum().backward()
    assert table.weight.grad[:, 0].tolist() == [2] * 12 + [1] * 4
