"""Whole programs give eager's answer."""

import pytest
import torch
from helpers import assert_matches_eager
from programs import PROGRAMS
from torch.utils._pytree import tree_leaves


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_program_matches_eager(backend, name):
    def program(device):
        results = PROGRAMS[name](device)
        # NaNs compare as equal, so a program that diverged would prove nothing.
        assert all(each.isfinite().all() for each in tree_leaves(results) if torch.is_tensor(each))
        return results

    assert_matches_eager(program, atol=1e-4, rtol=1e-4)
