"""Every command that the manual or an example shows is run or, where this machine cannot run it, composed."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from docs.manual import PAGES, ROOT, arguments_of, blocks, commands, prose, shown_files, spans
from docs.samples import write_samples
from mlrun.cli.app import app
from mlrun.cli.arguments import split_conf
from mlrun.config.schema import load_config
from mlrun.sweep.planning import make_plan

# A cluster, several devices, a Poplar SDK or a download.
NEEDS_MORE = re.compile(r"launcher=slurm|engine\.(devices|num_nodes|sdk)=|timm|lora|tickets|mnist|fashion")
LEFT_TO_THE_LONG_FORM = ["gradcheck conf=bet.yaml", "gradcheck engine.compile=true"]
COMMANDS = typer.main.get_command(app)


def run(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"mlrun {' '.join(arguments)}\n{result.output}"
    return result


def shortening(arguments, place):
    """Overrides for the short form. A resume gets more steps the later it stands, so that it has some left."""
    extends = arguments[0] == "resume" and any(each.startswith("trainer.epochs=") for each in arguments)
    if "--" in arguments or (arguments[0] not in ("train", "sweep") and not extends):
        return []
    overrides = [f"trainer.max_steps={2 + place * extends}"]
    if "conf=text_gpt" in arguments:
        overrides += ["scheduler.warmup_steps=1", "trainer.max_val_batches=1"]
    if arguments[0] == "sweep":
        overrides += ["launcher.workers=1"]
    return overrides


def compose(arguments):
    name, *rest = arguments
    settings = list(COMMANDS.get_command(None, name).make_context(name, rest).params.get("settings") or ())
    if name == "sweep":
        make_plan(*split_conf(settings))
    elif name not in ("resume", "export"):
        load_config(*split_conf(settings))


def interrupt(arguments):
    """Runs the command as a process, and presses Ctrl-C at its first line of scores."""
    lines = []
    with subprocess.Popen([sys.executable, "-m", "mlrun", *arguments], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("epoch") and not any(each.startswith("epoch") for each in lines):
                process.send_signal(signal.SIGINT)
            lines.append(line)
    assert process.returncode in (130, -signal.SIGINT), lines
    return "".join(lines)


def wording(line):
    """Without what differs between machines: the numbers, the plurals that follow them, and the padding."""
    return re.sub(r"[-+]?\d[\d,.e-]*|s\b|\s", "", line)


def follow(page, shorten):
    write_samples()
    for name, text in shown_files(page).items():
        Path(name).write_text(text)
    printed = []
    for place, (line, shown) in enumerate(commands(page)):
        assert subprocess.run(["bash", "-n", "-c", line]).returncode == 0, line
        sweeps = [path.parent.name for path in sorted(Path().glob("runs/*/plan.json"))]
        arguments = arguments_of(line.replace("SWEEP", sweeps[-1]) if sweeps else line)
        command = " ".join(arguments)
        if NEEDS_MORE.search(command) or (shorten and command in LEFT_TO_THE_LONG_FORM):
            compose(arguments)
        elif shorten:
            printed.append(run(arguments + shortening(arguments, place)).stdout)
        else:
            printed.append(interrupt(arguments) if "^C" in shown else run(arguments).output)
            real = {*map(wording, printed[-1].splitlines()), "...", "^C"}
            assert [each for each in shown if wording(each) not in real] == [], printed[-1]
    return printed


@pytest.mark.parametrize("shorten", [True, pytest.param(False, marks=pytest.mark.long)], ids=["short", "whole"])
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_work_in_order(project, page, shorten):
    printed = follow(page, shorten)
    if page == "checks.md":
        _, fused, plain = (line.split() for line in printed[-1].splitlines()[-3:])
        assert fused[-2:] == plain[-2:]
    if page == "tutorial.md":
        stopped, unbroken = (Path("runs", name, "checkpoints/last.safetensors") for name in ("stopped", "unbroken"))
        assert stopped.read_bytes() == unbroken.read_bytes()
    if page == "predictions.md":
        for example in blocks(page, "python"):
            exec(f"import mlrun\n{example}", {})


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_options_in_the_text_exist(page):
    unknown, options = [], {name: options_of(name) for name in COMMANDS.list_commands(None)}
    for span in spans(prose(page)):
        words = span.partition(" -- ")[0].replace("[", " ").replace("]", " ").split()
        if words[1:] and words[0] == "mlrun" and not words[1].startswith("-"):
            given = {word for word in words if re.fullmatch(r"--?[a-z-]+", word)}
            if words[1] not in options or not given <= options[words[1]]:
                unknown.append(span)
    assert unknown == []


def options_of(name):
    parameters = COMMANDS.get_command(None, name).params
    return {"--help", *(option for each in parameters for option in (*each.opts, *each.secondary_opts))}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: path.parent.name)
def test_the_command_at_the_top_of_an_example_composes(project, path):
    write_samples()
    (line,) = re.findall(r"^#\s+(mlrun .*)", path.read_text(), re.MULTILINE)
    assert f"conf={path.relative_to(ROOT)}" in line
    compose(arguments_of(line))
