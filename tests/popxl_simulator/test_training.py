import numpy as np
import pytest
import torch

from popxl_simulator.harness import counters, popxl
from popxl_simulator.mlp_program import RATE, make_problem, train


@pytest.mark.parametrize(("replicas", "shard"), [(1, False), (4, False), (4, True), (8, True)])
def test_a_replicated_network_trains_like_torch(replicas, shard):
    weights, x, y = make_problem(30)
    calls = counters.host_calls
    trained, losses = train(popxl, weights, x, y, replicas, shard)

    w1, b1, w2, b2 = parameters = [torch.tensor(w, requires_grad=True) for w in weights]
    optimizer = torch.optim.Adam(parameters, RATE)
    for inputs, labels, loss in zip(torch.tensor(x), torch.tensor(y).long(), losses, strict=True):
        optimizer.zero_grad()
        expected = torch.nn.functional.cross_entropy((inputs @ w1 + b1).relu() @ w2 + b2, labels)
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(trained, parameters, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)

    whole_state = 3 * sum(w.nbytes for w in weights)
    assert counters.variable_bytes_per_replica == pytest.approx(whole_state / (replicas if shard else 1), rel=0.01)
    assert counters.host_calls - calls == 3
