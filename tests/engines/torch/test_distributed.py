"""The parts of training on several ranks that can be tried in one process."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from mlrun.engines.torch import cluster, data_parallel, process_group
from mlrun.engines.torch.cluster import detect_cluster
from mlrun.engines.torch.rank_store import LostRank, RankStore

STEP = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "7"}
TWO_NODES = STEP | {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "gpu[03-05,9],cpu1"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}


def test_the_rank_that_slurm_gives():
    assert detect_cluster({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}) is None
    found = detect_cluster(TWO_NODES)
    assert (found.rank, found.world_size, found.local_rank) == (3, 4, 1)


@pytest.mark.parametrize(
    ("environment", "address", "single_node"),
    [
        (TWO_NODES, "gpu03", False),
        (TWO_NODES | {"SLURM_LAUNCH_NODE_IPADDR": "127.0.1.1"}, "gpu03", False),
        (STEP | {"SLURM_STEP_NUM_NODES": "1", "MASTER_ADDR": "gpu03"}, "127.0.0.1", True),
        (TORCHRUN | {"MASTER_ADDR": "localhost.localdomain"}, "127.0.0.1", True),
        (TORCHRUN | {"MASTER_ADDR": "localhost-7"}, "localhost-7", False),
        (TORCHRUN | {"MASTER_ADDR": "gpu03", "LOCAL_WORLD_SIZE": "2"}, "gpu03", True),
    ],
)
def test_where_the_ranks_meet(environment, address, single_node):
    found = detect_cluster(environment)
    assert (found.master_addr, found.single_node) == (address, single_node)


@pytest.mark.parametrize(("own_address", "interface"), [("127.0.1.1", "eno1"), ("192.0.2.7", None)])
def test_a_node_whose_name_is_a_loopback_address_uses_its_default_route(tmp_path, monkeypatch, own_address, interface):
    (tmp_path / "route").write_text("Iface\tDestination\ndocker0\t000011AC\neno1\t00000000\n")
    monkeypatch.setattr(cluster, "_ROUTES", tmp_path / "route")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: own_address)
    assert detect_cluster(TWO_NODES).network_interface() == interface


@pytest.fixture
def store(tmp_path):
    return RankStore.in_folder(tmp_path, 0, 1)


def test_gradients_are_reduced_while_backward_runs(store, monkeypatch):
    events, stock = [], data_parallel._sum_bucket

    def noting(state, bucket):
        events.append("reduce")
        return stock(state, bucket)

    monkeypatch.setattr(data_parallel, "_sum_bucket", noting)
    first, last = (torch.nn.Linear(600, 600, bias=False) for _ in range(2))  # large enough for two buckets
    with process_group.process_group(store, "cpu") as ranks:
        parallel = data_parallel.DataParallel(ranks, [*first.parameters(), *last.parameters()])
        hidden = first(torch.ones(1, 600))
        hidden.register_hook(lambda grad: events.append("first layer"))
        parallel.last_backward(last(hidden).sum())
        parallel.close()
    assert events == ["reduce", "first layer", "reduce"]


def test_reentrant_checkpointing_and_sparse_and_unused_parameters_get_torchs_gradients(store):
    torch.manual_seed(0)
    table, layer, unused = torch.nn.Embedding(5, 3, sparse=True), torch.nn.Linear(3, 3), torch.nn.Linear(1, 1)
    parameters = [table.weight, *layer.parameters(), *unused.parameters()]

    def loss():
        return checkpoint(layer, layer(table(torch.tensor([1, 4]))), use_reentrant=True).square().sum()

    loss().backward()
    expected = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    with process_group.process_group(store, "cpu") as ranks:
        parallel = data_parallel.DataParallel(ranks, parameters)
        parallel.last_backward(loss())
        parallel.close()
    assert table.weight.grad.is_sparse and unused.weight.grad is None
    for parameter, grad in zip(parameters[:3], expected, strict=False):
        torch.testing.assert_close(parameter.grad.to_dense(), grad.to_dense())


def test_a_collectives_own_error_is_not_blamed_on_another_rank(store, monkeypatch):
    monkeypatch.setattr(dist, "destroy_process_group", lambda: pytest.fail("on NCCL, this waits for all ranks"))
    with pytest.raises(RuntimeError, match="invalid root rank"), process_group.process_group(store, "cpu"):
        dist.group.WORLD.broadcast(torch.ones(1), 3)
    assert "invalid root rank" in store.failure()[0] and not dist.is_initialized()


@pytest.mark.parametrize("interfaces", ["lo", "lo,lo"])
def test_an_abort_reaches_ranks_that_wait_in_a_group_that_is_still_held(monkeypatch, interfaces):
    """Threads stand in for three ranks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interfaces)
    shared = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        groups = list(pool.map(lambda rank: dist.ProcessGroupGloo(shared, rank, 3, timedelta(minutes=1)), range(3)))
    waiting = [group.allreduce([torch.ones(1)]) for group in groups[1:] for _ in interfaces.split(",")]
    monkeypatch.setattr(process_group, "_world", SimpleNamespace(pg_map=groups[:1]))
    process_group._abort_groups()
    for work in waiting:
        with pytest.raises(RuntimeError, match=process_group._DISCONNECTED):
            work.wait()


def test_a_lost_connection_is_explained_by_the_rank_that_failed_first(store, tmp_path):
    for rank in (2, 1):
        RankStore.in_folder(tmp_path, rank, 3).report_failure(ValueError(f"planted on {rank}"))
    with pytest.raises(LostRank, match="Rank 2 failed: ValueError: planted on 2"):  # noqa: SIM117
        with process_group.process_group(store, "cpu"):
            raise RuntimeError("Connection closed by peer")


@pytest.mark.parametrize("ending", ["finishes", "raises", "dies"])
def test_the_watchdog_aborts_the_other_ranks_unless_one_finishes(monkeypatch, ending):
    """Threads stand in for three ranks, and an event for NCCL's abort."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shared, aborts = dist.HashStore(), [threading.Event() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        groups = list(pool.map(lambda rank: dist.ProcessGroupGloo(shared, rank, 3, timedelta(minutes=5)), range(3)))
    survivors = [process_group.Watchdog(groups[rank], aborts[rank].set) for rank in (0, 1)]
    if ending == "dies":
        del groups[2]
    else:
        process_group.Watchdog(groups[2], aborts[2].set).stop(failed=ending == "raises")
    for each in survivors:
        each._thread.join(60)
    assert [each.is_set() for each in aborts] == [ending != "finishes"] * 2 + [False]


def test_on_cuda_a_watchdog_runs_for_as_long_as_the_group(store, monkeypatch):
    """Gloo stands in for NCCL."""
    stock, rounds = dist.init_process_group, threading.Event()
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: stock("gloo", **options))
    exchange = dist.ProcessGroup.alltoall_base
    monkeypatch.setattr(dist.ProcessGroup, "alltoall_base", lambda *given: (exchange(*given), rounds.set())[0])
    with process_group.process_group(store, "cuda"):
        assert rounds.wait(60)
    assert "watchdog" not in [each.name for each in threading.enumerate()]
