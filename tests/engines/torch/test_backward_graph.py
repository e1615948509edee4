"""A muted loss gives zeros, and leaves later backward passes alone."""

import torch

from mlrun.engines.torch.backward_graph import mute


def test_a_view_of_a_weight_that_is_kept_between_passes_is_muted_only_once():
    weight = torch.ones(2, 3, requires_grad=True)
    kept = weight.T
    mute(empty := kept.sum() / 0)
    empty.backward()
    assert torch.equal(weight.grad, torch.zeros(2, 3))
    kept.sum().backward()
    assert torch.equal(weight.grad, torch.ones(2, 3))
