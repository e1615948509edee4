"""DataLoaders and streams: a plain loop's numbers, exact resume, and what is refused."""

import importlib
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import mlrun
from mlrun.config.schema import load_config
from mlrun.config.user_code import roots_for
from mlrun.experiment.execute import Observer
from mlrun.experiment.start import start_run
from mlrun.runs.checkpoint import read_checkpoint
from mlrun.runs.run import read_run
from mlrun.verify import verify
from support import after_step, assert_same_run, command, history, launch, logged_step, saved, wait_until

long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


@pytest.fixture
def feeds(project):
    spec = importlib.util.spec_from_file_location("plain_feeds", project / "feeds.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def given(kind, workers=0):
    return f"data={{_target_:feeds.loaders,kind:{kind},workers:{workers}}}"


def train(*overrides):
    return mlrun.train("run.yaml", list(overrides))


def start(*overrides):
    """Unlike `train`, it does not pass on the signal that has stopped the run."""
    config, folder = load_config("run.yaml", list(overrides))
    return start_run(config, roots_for(folder), Observer())


def stopped_at(step, *overrides):
    with after_step(step, lambda: os.kill(os.getpid(), signal.SIGTERM)):
        run = start(*overrides)
    assert (run.status, run.step) == ("interrupted", step), run.error
    return run


def whole_batches(loader, joined=1):
    for epoch in itertools.count():
        if hasattr(loader.batch_sampler, "set_epoch"):
            loader.batch_sampler.set_epoch(epoch)
        batches = list(loader)
        for start in range(0, len(batches), joined):
            yield batches[start : start + joined]


def assert_plain_loop(run, feeds, loader, joined=1):
    net, losses = feeds.Net().double(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batches in itertools.islice(whole_batches(loader, joined), run.step):
        outputs = [net(x["x"].double(), x["edges"]) if isinstance(x, dict) else net(x.double()) for x, _ in batches]
        loss = torch.nn.functional.cross_entropy(torch.cat(outputs), torch.cat([y for _, y in batches]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose([each["loss"] for each in history(run.dir, "train")], losses, rtol=0, atol=1e-12)
    weights = read_checkpoint(run.dir / "checkpoints/last.safetensors").arrays  # which may be in shards
    np.testing.assert_allclose(weights["model/layer.weight"], net.layer.weight.detach(), rtol=0, atol=1e-12)
    if "val/loss" in run.metrics:
        loss = torch.nn.functional.cross_entropy(net(feeds.X[100:].double()), feeds.Y[100:])
        assert run.metrics["val/loss"] == pytest.approx(loss.item(), abs=1e-12)


@pytest.mark.parametrize(
    ("kind", "workers", "more", "joined"),
    [
        ("weighted", 0, [], 1),
        ("weighted", 0, ["trainer.batch_size=48", "trainer.microbatch_size=5"], 3),
        ("buckets", 0, ["trainer.microbatch_size=4"], 1),
        ("packed", 0, [], 1),
        ("graphs", 0, ["trainer.batch_size=32"], 2),
        ("closure", 0, [], 1),
        ("own_generator", 0, [], 1),
        ("lasting", 2, [], 1),
        pytest.param("own_generator", 2, ["engine.devices=2"], 1, marks=long),
        pytest.param("buckets", 0, ["engine.devices=3"], 1, marks=long),
        pytest.param("buckets", 0, ["engine.devices=2", "engine.shard=true"], 1, marks=long),
    ],
)
def test_the_numbers_are_a_plain_loops(feeds, kind, workers, more, joined):
    run = train(given(kind, workers), "dtype=float64", "trainer.max_steps=23", *more)
    assert run.step == 23, run.error
    assert_plain_loop(run, feeds, feeds.TRAIN[kind](num_workers=workers), joined)


@pytest.mark.parametrize("kind", ["weighted", "packed"])
def test_a_datamodules_sampler_and_packing_are_honoured(feeds, kind):
    run = train(f"data={{_target_:feeds.module,kind:{kind}}}", "dtype=float64", "trainer.epochs=2")
    assert run.step == 14
    assert_plain_loop(run, feeds, feeds.TRAIN[kind]())


def test_a_lightning_module_takes_the_loaders_that_a_function_returns(feeds):
    overrides = [given("buckets"), "model._target_=feeds.lightning", "dtype=float64", "trainer.log_every_steps=1"]
    assert_plain_loop(mlrun.train(None, [*overrides, "trainer.epochs=1"]), feeds, feeds.TRAIN["buckets"]())


def test_a_packing_collate_fn_takes_the_trainers_batches(feeds):
    sizes = ["trainer.batch_size=24", "trainer.shuffle=false", "trainer.epochs=2", "dtype=float64"]
    run = train("data={_target_:feeds.rows,collate_fn:feeds.pack}", *sizes)
    first = feeds.pack([feeds.ROWS[row] for row in range(24)])
    loss = torch.nn.functional.cross_entropy(feeds.Net()(first[0]), first[1])
    assert (run.step, history(run.dir)[0]["loss"]) == (14, pytest.approx(loss.item()))


def test_checks_at_launch_take_no_rows_from_a_stream_that_can_be_read_once(feeds):
    run = train(given("once"), "dtype=float64", "trainer.max_steps=10")
    assert_plain_loop(run, feeds, feeds.TRAIN["once"]())
    with pytest.raises(mlrun.RunError, match="no batch in its second pass"):
        train(given("once"), "trainer.max_steps=11")


@pytest.mark.parametrize(
    ("data", "stops"),
    [
        (given("weighted"), [3, 7, 17]),
        (given("globally_weighted"), [9]),
        (given("buckets"), [8]),
        (given("closure"), [12]),
        (given("shuffled", 2), [13]),
        (given("own_generator"), [21]),
        pytest.param(given("lasting", 2), [13], marks=long),
        pytest.param("data={_target_:feeds.stream,num_workers:2}", [2, 6, 9], marks=long),
    ],
)
def test_a_resume_gives_the_same_bytes(data, stops):
    overrides = [data, "trainer.max_steps=24", "trainer.validate_every_steps=12"]
    for step in stops:
        stopped_at(step, *overrides, "run_id=broken")
    run = train(*overrides, "run_id=broken")
    assert_same_run(run.dir, train(*overrides).dir)
    assert not run.record.notes


@pytest.mark.parametrize(
    ("kind", "workers", "is_whole"),
    [
        ("whole_state", 0, True),
        ("lossy_state", 0, False),
        pytest.param("sticky_state", 0, False, marks=long),
        pytest.param("kept_state", 0, True, marks=long),
        pytest.param("whole_state", 2, True, marks=long),
        pytest.param("own_state", 0, True, marks=long),
        pytest.param("lossy_state", 2, False, marks=long),
        pytest.param("stateful_rows", 0, None, marks=long),
        pytest.param("stateful_rows", 2, None, marks=long),
    ],
)
def test_a_loaders_own_state_is_used_only_if_it_is_whole(kind, workers, is_whole, monkeypatch):
    from mlrun.tasks.loaders.reader import Reader

    overrides = [given(kind, workers), "trainer.max_steps=240", "trainer.log_every_steps=40"]
    run, seek, read = stopped_at(140, *overrides), Reader.seek, []

    def counted(*arguments):
        Path("read").write_text("")
        found = seek(*arguments)
        read.append(Path("read").stat().st_size)
        Path("read").unlink()
        return found

    with monkeypatch.context() as patch:
        patch.setattr(Reader, "seek", counted)
        run = mlrun.resume(run)
    assert_same_run(run.dir, train(*overrides).dir)
    assert is_whole in (None, read[0] < 2 * 140)


def test_a_signal_is_heeded_while_reading_forward(monkeypatch):
    from mlrun.tasks.loaders.reader import Reader

    overrides = [given("own_state"), "trainer.max_steps=40"]
    run, seek = stopped_at(30, *overrides), Reader.seek
    before = (run.dir / "checkpoints/last.safetensors").read_bytes()
    Path("stop_at").write_text("10")
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "seek", lambda *arguments: Path("read").touch() or seek(*arguments))
        run = start(*overrides, f"run_id={run.id}")
    assert (run.status, run.step, len(Path("read").read_text())) == ("interrupted", 30, 10)
    assert (run.dir / "checkpoints/last.safetensors").read_bytes() == before
    assert_same_run(mlrun.resume(run).dir, train(*overrides).dir)


@long
def test_a_resume_says_when_the_batches_have_changed():
    run = stopped_at(3, given("weighted"), "trainer.epochs=1")
    Path("feeds.py").write_text(Path("feeds.py").read_text().replace("manual_seed(7)", "manual_seed(8)"))
    assert "other batches than it did before" in command("resume", run.dir, "--current-code").stderr


@long
@pytest.mark.parametrize("data", [given("shuffled", 2), given("globally_weighted"), given("whole_state", 2)])
def test_a_killed_command_resumes_to_the_same_bytes(data):
    overrides = [data, "trainer.max_steps=300", "trainer.checkpoint_every_steps=7", "trainer.validate_every_steps=100"]
    with launch("train", "conf=run.yaml", *overrides, "run_id=killed") as process:
        wait_until(lambda: logged_step("runs/killed") >= 75)
        process.kill()
    assert logged_step("runs/killed") < 300
    assert command("resume", "killed").returncode == 0
    assert_same_run("runs/killed", train(*overrides).dir)


@long
def test_workers_outlast_a_signal_to_every_process():
    overrides = [given("shuffled", 2), "trainer.max_steps=100000", "run_id=stopped"]
    with launch("train", "conf=run.yaml", *overrides, start_new_session=True) as process:
        wait_until(lambda: logged_step("runs/stopped") >= 13)
        os.killpg(process.pid, signal.SIGTERM)
        printed = process.communicate()[1]
    assert read_run(Path("runs/stopped")).status == "interrupted", printed


@long
@pytest.mark.parametrize("more", [[], ["engine.shard=true"]])
def test_a_stream_goes_on_with_another_number_of_ranks(feeds, more):
    overrides = [given("own_generator", 2), "dtype=float64", "trainer.max_steps=30", "trainer.microbatch_size=4"]
    run = stopped_at(13, *overrides, "engine.devices=2", *more)
    run = mlrun.resume(run, ["engine.devices=3"])
    assert run.step == 30, run.error
    assert_plain_loop(run, feeds, feeds.TRAIN["own_generator"](num_workers=2))


@pytest.mark.parametrize("model", ["{name:mlp,hidden:[6]}", "{name:mlp,hidden:[6],batch_norm:true}"])
def test_a_portable_model_is_traced_for_every_size_that_it_meets(model):
    overrides = [given("own_generator"), f"model={model}", "dtype=float64", "trainer.max_steps=12"]
    traced, eager = (saved(train(*overrides, f"engine.trace={each}").dir) for each in ("true", "false"))
    for name in (name for name in traced if name.startswith("model/")):
        np.testing.assert_allclose(traced[name], eager[name], rtol=0, atol=1e-12)


def test_eval_predict_and_gradcheck_take_streams(cli, feeds):
    run = train("data._target_=feeds.stream", "trainer.max_steps=8", "trainer.batch_size=20")
    scores = cli("eval", run.dir, "--split", "val", "--split", "test", "--split", "train", "--json")["metrics"]
    logits = torch.nn.functional.linear(
        feeds.X, *(torch.tensor(saved(run.dir)[f"model/layer.{n}"]) for n in ("weight", "bias"))
    )
    for split, rows in {"train": 150, "val": 50, "test": 30}.items():
        loss = torch.nn.functional.cross_entropy(logits[:rows], feeds.Y[:rows])
        assert scores[f"{split}/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert mlrun.load(run).predict(feeds.X.numpy()).tolist() == logits.argmax(1).tolist()
    cli("gradcheck", "conf=run.yaml", given("buckets"))


@long
@pytest.mark.parametrize("data", [given("shuffled", 2), given("weighted")])
def test_verify_passes(data):
    checks = {each.name: each.status for each in verify("run.yaml", [data, "trainer.max_steps=20"]).checks}
    assert list(checks.values()) == ["passed", "passed", "passed", "skipped", "skipped", "passed"], checks


def test_a_model_with_more_outputs_than_named_classes_is_refused():
    Path("named.py").write_text("import feeds\n\ndata = lambda: {**feeds.sorted_stream(), 'classes': ['a', 'b']}\n")
    with pytest.raises(mlrun.InputError, match="3 outputs, but the data names 2 classes"):
        train("data._target_=named.data", "trainer.max_steps=3", "trainer.batch_size=1000")


def test_classes_that_a_stream_shows_late_are_kept():
    run = train("data._target_=feeds.sorted_stream", "trainer.max_steps=3", "trainer.batch_size=1000")
    assert list(mlrun.load(run).classes) == [0, 1, 2]
    with pytest.raises(mlrun.RunError, match="class 2, but the model was built for the 2"):
        train("data._target_=feeds.sorted_stream", "trainer.max_steps=3", "trainer.batch_size=1000", "model=mlp")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([given("shuffled")], "trainer.max_steps is needed"),
        ([given("unseeded"), "trainer.max_steps=2"], "other batches each time"),
        ([given("unshared", 2), "trainer.max_steps=2"], "each worker of train gives the same rows"),
        ([given("weighted"), "trainer.batch_size=24"], "makes batches of 16"),
        ([given("buckets"), "trainer.batch_size=24"], "batch sampler or stream decides"),
        ([given("weighted"), "trainer.shuffle=true"], "your DataLoader decides"),
        ([given("weighted"), "data.num_workers=2"], "data.num_workers does not act"),
        ([given("graphs"), "trainer.microbatch_size=4"], "cannot be cut"),
        (["data._target_=feeds.stream", "trainer.shuffle=true"], "cannot act on a stream"),
    ],
)
def test_what_cannot_work_is_refused_at_launch(overrides, message):
    with pytest.raises(mlrun.InputError, match=message):
        train(*overrides)
    assert not Path("runs").exists()
