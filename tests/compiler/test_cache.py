"""The cache of machine code: cold, warm, damaged, shared, and open to others."""

import ctypes
import os

import pytest

from mlrun.compiler import cache, native
from support import assert_same_run, launch

RUN = ["train", "data=digits", "model.hidden=[8]", "trainer.epochs=1", "engine.compile=true"]


@pytest.fixture
def made():
    """Asks the cache for something, and says whether that had to be made."""

    def ask(description="a"):
        calls = []
        assert (
            cache.cached(description, lambda: calls.append(1) or description.encode() * 99) == description.encode() * 99
        )
        return bool(calls)

    return ask


def files():
    return sorted(cache.cache_folder().iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
)
def test_a_file_that_is_damaged_or_open_to_others_is_made_again(made, damage):
    assert made() and not made()
    damage(*files())
    assert made() and not made()


def test_a_whole_file_under_another_name_is_not_taken(made):
    assert made("a") and made("b")
    first, second = files()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert made("a") and made("b")


def test_a_folder_that_others_may_write_to_or_own_is_not_used(made, monkeypatch):
    assert made() and cache.cache_folder().stat().st_mode & 0o777 == 0o700
    cache.cache_folder().chmod(0o770)
    assert made() and made("b") and len(files()) == 1
    cache.cache_folder().chmod(0o700)
    assert not made()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert made()


def test_without_a_place_for_it_everything_is_compiled(made, project):
    (project / ".cache").write_text("not a folder")
    assert made() and made()


def test_it_does_not_grow_without_end(made, monkeypatch):
    monkeypatch.setattr(cache, "MOST_FILES", 6)
    assert all(made(str(number)) for number in range(20)) and len(files()) <= 6


def test_unlike_processors_never_share_a_file(monkeypatch):
    host, text = native.this_processor(), "define i64 @answer() {\nret i64 42\n}"
    fewer = ",".join(each for each in host.features.split(",") if each.startswith("-"))
    for count, processor in [(1, host), (2, host._replace(features=fewer)), (3, host._replace(name="")), (3, host)]:
        monkeypatch.setattr(native, "this_processor", lambda processor=processor: processor)
        (address,) = native.load(text, ["answer"])
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == 42 and len(files()) == count


@pytest.mark.parametrize("together", [2, pytest.param(20, marks=pytest.mark.long)])
def test_runs_have_the_same_bytes_whatever_they_find_in_it(together, project):
    def run(*names):
        for process in [launch(*RUN, f"run_id={name}") for name in names]:
            assert "compiled" in "".join(process.communicate()) and process.returncode == 0

    run(*(f"cold{number}" for number in range(together)))
    before = {path: (path.stat().st_ino, path.read_bytes()) for path in files()}
    run("warm")
    assert before == {path: (path.stat().st_ino, path.read_bytes()) for path in files()} and len(before) == 3
    for path, (_, content) in before.items():
        path.write_bytes(content[:500] + bytes(200) + content[700:])
    run("damaged")
    for folder in (project / "runs").glob("[cd]*"):
        assert_same_run(folder, project / "runs" / "warm")
