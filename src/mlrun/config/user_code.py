"""The user's own modules: importing them, calling a `_target_`, and keeping a copy with the run."""

import contextlib
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mlrun.config.interpolation import escape, fill_in, map_text
from mlrun.config.schema import Target
from mlrun.data.keys import reseed_globals
from mlrun.errors import InputError, explain, suggest
from mlrun.files import same_bytes
from mlrun.runs.record import RunRecord, read_record
from mlrun.settings import SettingError

log = logging.getLogger(__name__)

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
# Where the user's code is being imported from.
ROOTS: ContextVar[Sequence[Path]] = ContextVar("roots", default=())


def roots_for(config_folder: Path | None) -> list[Path]:
    """Where a `_target_` is imported from. A run's config.yaml finds the code that was kept with it."""
    if config_folder is None:
        return [Path.cwd()]
    if not (config_folder / "run.json").is_file():
        return list(dict.fromkeys([config_folder, Path.cwd()]))
    with contextlib.suppress(InputError):  # a damaged record is no reason to refuse its config
        _compare_with_run(config_folder, read_record(config_folder))
    return [config_folder / "code", Path.cwd()]


def _compare_with_run(folder: Path, record: RunRecord) -> None:
    if changed := _changed_files(folder, record.code):
        log.warning(
            "%s has changed or moved since that run began, and this one uses that run's copy. To use the files as "
            "they are now, copy config.yaml to their folder and name it there.",
            ", ".join(changed),
        )
    if keys := dict.fromkeys(change["key"] for change in record.changes if change["step"]):
        log.warning("That run changed %s on the way. This one has the final values from step 1.", ", ".join(keys))


def _changed_files(folder: Path, code: Mapping[str, Any]) -> list[str]:
    return [
        original for name, original in code["files"].items() if not same_bytes(Path(original), folder / "code" / name)
    ]


@contextlib.contextmanager
def importing_from(roots: Sequence[Path]) -> Iterator[None]:
    """Puts `roots` on the import path, and unloads their modules afterwards: the next run's may have the same names."""
    loaded, no_bytecode, arguments = set(sys.modules), sys.dont_write_bytecode, sys.argv
    sys.argv = arguments[:1] if roots else arguments  # a module may call parse_args() as it is imported
    sys.path[:0] = map(str, roots)
    sys.dont_write_bytecode = no_bytecode or bool(roots)
    importlib.invalidate_caches()
    token = ROOTS.set([*roots, *ROOTS.get()])
    try:
        yield
    finally:
        ROOTS.reset(token)
        packages = {name.partition(".")[0] for name in _user_modules(roots)} - loaded
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
        sys.dont_write_bytecode, sys.argv = no_bytecode, arguments
        for root in roots:
            with contextlib.suppress(ValueError):
                sys.path.remove(str(root))


def imported_files(roots: Sequence[Path]) -> dict[str, Path]:
    """The user's modules that are loaded, by their path below the root."""
    return dict(_user_modules(roots).values())


def _user_modules(roots: Sequence[Path]) -> dict[str, tuple[str, Path]]:
    found = {}
    for root in roots:
        for name, module in list(sys.modules.items()):
            file, stem = getattr(module, "__dict__", {}).get("__file__"), f"{root}/{name.replace('.', '/')}"
            if file in (f"{stem}.py", f"{stem}/__init__.py") and name.partition(".")[0] != "mlrun":
                found[name] = file.removeprefix(f"{root}/"), Path(file)
    return found


def roots_on_resume(folder: Path, code: Mapping[str, Any], current: bool) -> list[Path]:
    """A resume imports the original files, which may read their neighbours, or the run's copy if they changed."""
    roots = [Path(root) for root in code["roots"]]
    changed = _changed_files(folder, code)
    if current:
        return [*roots, Path.cwd()]
    if changed:
        log.warning(
            "%s has changed or moved since the run began, so the run goes on with its own copy. "
            "`mlrun resume --current-code` uses the files as they are now.",
            ", ".join(changed),
        )
    return [folder / "code", *roots] if changed else roots


def instantiate(target: Target, key: str, known: Mapping[str, Any], takes: int = 0) -> Any:
    """Calls a `_target_`. A plain function that still needs exactly `takes` arguments is itself the result."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate as hydra_instantiate

    keys = map_text(fill_in(target.keys, known, key), escape)
    missing = check_call(keys, key, takes)
    try:
        return hydra_instantiate({"_convert_": "all", **keys, **({"_partial_": True} if missing else {})})
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise InputError(f"{key}: {target} failed: {explain(cause)}") from cause


def ready_to_call(target: Target, key: str, known: Mapping[str, Any]) -> dict[str, Any]:
    """A `_target_`'s keys, checked, for an engine to give to Hydra each time it needs a fresh object."""
    keys = map_text(fill_in(target.keys, known, key), escape)
    check_call(keys, key)
    return keys


def seeded(make: Callable[[], Any], seed: int, name: str, imports: tuple[Target, str] | None = None) -> Any:
    """Calls the user's code with its generators seeded. Torch's can be only once it is imported."""
    if imports:
        locate(str(imports[0]), f"{imports[1]}._target_")
    had_torch = "torch" in sys.modules
    reseed_globals(seed, name)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(torch.initial_seed())  # for what is made on a GPU
    made = make()
    return made if had_torch or "torch" not in sys.modules else seeded(make, seed, name)


def locate(name: str, key: str) -> Any:
    """Imports a dotted name. Unlike Hydra's search, this tells a missing module from a fault inside it."""
    parts, found = name.split("."), None
    for depth, part in enumerate(parts, 1):
        path = ".".join(parts[:depth])
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(path)
        except (Exception, SystemExit) as error:
            if not isinstance(error, ModuleNotFoundError) or error.name != path:
                as_script = f"\nIf it is a script, run it as one: mlrun train -- python {path.replace('.', '/')}.py"
                hint = as_script if isinstance(error, SystemExit) else ""
                raise InputError(f"{key}: importing {path} failed: {explain(error)}{hint}") from error
            if found is None:
                raise SettingError(key, f"names '{part}', but no {part}.py is beside the config or here.") from None
            names = [each for each, value in vars(found).items() if callable(value) and not each.startswith("_")]
            raise SettingError(key, f"names '{path}', which does not exist. {suggest(part, names[-30:])}") from None
    return found


def check_call(keys: Mapping[str, Any], key: str, takes: int = 0) -> list[str]:
    """Refuses unknown and missing arguments, nested calls' too. Returns those that are left for mlrun to pass."""
    function = locate(keys["_target_"], f"{key}._target_")
    given = {name: value for name, value in keys.items() if name not in _HYDRA_KEYS}
    if keys.get("_recursive_", True):
        for name, value in given.items():
            _check_nested(value, f"{key}.{name}")
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names = [each.name for each in named]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    for name in given:
        if name not in names and not takes_any:
            hint = suggest(name, names, "arguments")
            raise SettingError(f"{key}.{name}", f"is not an argument of {keys['_target_']}. {hint}")
    unfilled = named[len(keys.get("_args_", ())) :]
    missing = [each.name for each in unfilled if each.default is each.empty and each.name not in given]
    optional = "sample_weight" if key.startswith("metrics") else "step" if key == "loss" else None
    passed = [name for name in missing if name != optional]
    if missing and not keys.get("_partial_") and not (len(passed) == takes and inspect.isfunction(function)):
        raise SettingError(
            f"{key}.{missing[0]}",
            f"is missing: {keys['_target_']} needs it. (Another _target_ drops the earlier one's keys.)",
        )
    return missing


def _check_nested(argument: Any, key: str) -> None:
    if isinstance(argument, list):
        for index, item in enumerate(argument):
            _check_nested(item, f"{key}.{index}")
    elif isinstance(argument, dict) and "_target_" in argument:
        check_call(argument, key)
