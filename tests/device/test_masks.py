"""Indexing by boolean masks, and other ops whose shapes depend on data."""

import random

import pytest
import torch
from helpers import CPU, LAZY, assert_matches_eager, count, fallbacks, ramp


def cuts():
    return count("CachedCompile") + count("UncachedCompile")


@pytest.mark.parametrize("seed", range(12))
def test_masks_among_other_indices_match_eager_both_ways(backend, seed):
    def program(device):
        draw = random.Random(seed)
        x = ramp(3, 4, 2, 5).to(device).requires_grad_()
        first, rank = draw.randrange(3), draw.choice([1, 2])
        mask = torch.rand(x.shape[first : first + rank]) < draw.choice([0, 0.5, 1])
        mask = draw.choice([mask, mask.to(device), ~mask.to(device)])
        index = (*[draw.choice([slice(None), 1]) for _ in range(first)], mask)
        index += draw.choice([(), (..., torch.tensor([1]))]) if first + rank < 4 else ()
        picked, y = x.permute(0, 1, 2, 3)[index], x * 2
        y[index] = picked.sin()
        (y.square().sum() + picked.cos().sum()).backward()
        return picked, picked.stride(), y, x.grad

    assert_matches_eager(program)


@pytest.mark.parametrize(("is_pending", "wanted"), [(False, 0), (True, 1)])
def test_only_a_pending_mask_cuts_and_its_backward_pass_does_not(is_pending, wanted):
    x, mask = ramp(6, 2).to(LAZY).requires_grad_(), (ramp(6) > 0).to(LAZY)
    mask = ~mask if is_pending else mask
    x.exp()[mask].sum().backward()
    assert (cuts(), len(fallbacks())) == (wanted, wanted)


def test_nonzero_of_a_computed_tensor_leaves_pending_ops_pending():
    x = ramp(6).to(LAZY)
    y = x.exp()
    assert len(x.nonzero()) == 6 and not cuts()
    assert len(x.zero_().nonzero()) == 0 and y.min() > 0


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x, mask: x[mask[:2]],
        lambda x, mask: x[mask, mask],
        lambda x, mask: x.index_put_((mask,), x[:2]),
    ],
)
def test_a_mask_that_does_not_fit_raises_as_in_eager(attempt):
    errors = []
    for device in (CPU, LAZY):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            attempt(ramp(4).to(device), torch.tensor([True, True, False, True]).to(device))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_comparing_computed_tensors_cuts_nothing_unless_they_are_being_written(backend):
    def program(device):
        choice, x = torch.tensor([[0, 2], [1, 2]]).to(device), ramp(2, 2).to(device)
        y = x.exp()
        seen = [(choice.t()[1] == 2).nonzero(), y[choice > 0], bool(choice[1, 0] < choice[0, 1])]
        kept = x.t() >= choice
        seen += [kept[1].nonzero(), kept]
        assert device == CPU or not cuts()
        choice.add_(1)
        return seen, (choice == 2).nonzero(), (y > 1).nonzero()

    assert_matches_eager(program)
