"""`mlrun export --format pretrained`: a transformers model or a peft adapter, as `save_pretrained` writes it."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlrun
from mlrun.data.listing import some
from mlrun.errors import InputError, users_code
from mlrun.files import partial_path, read_regular, write_json
from mlrun.inference.tokenizer import checkpoints_tokenizer, returned_tokenizer
from mlrun.outputs.overwriting import require_safe_output
from mlrun.tasks.predictor import predictor_class
from mlrun.tasks.saved_run import SavedRun

log = logging.getLogger(__name__)

_DESCRIPTION = "mlrun.json"  # where the export came from, and its files, which alone a later export may replace
_CONFIGS = ("config.json", "adapter_config.json")  # by which `from_pretrained` knows a folder
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def export_pretrained(saved: SavedRun, out: Path, runs_dir: Path) -> Path:
    """Returns the path of the description. Other files in the folder stay, as does a tokenizer that the user saved."""
    if os.path.exists(out) and not os.path.isdir(out):
        raise InputError(f"--out: {out} is a file, and this format is a folder. Choose another name.")
    earlier = _earlier_files(out)

    def is_earlier(path: Path) -> bool:
        return any(path == (out / name).resolve() for name in earlier)

    def require_free(names: set[str]) -> None:
        for name in sorted(names):
            require_safe_output(out / name, [], [saved.run], runs_dir, is_earlier)

    require_free({_DESCRIPTION, *_CONFIGS, *earlier})
    origin = {"mlrun": mlrun.__version__, "run": saved.run.id, "checkpoint": saved.which, "step": saved.checkpoint.step}
    tokenizer = returned_tokenizer(saved)
    with saved.importing_code(), _staging(out) as staging:
        model = _pretrained_model(*predictor_class(saved).tuned_module(saved), saved.run.id)
        _name_classes(model, saved.classes)
        if tokenizer is None and any((out / name).exists() for name in set(_TOKENIZERS) - earlier):
            log.warning("%s keeps the tokenizer that was saved there. Check that it is this model's.", out)
        elif tokenizer is None:
            tokenizer = checkpoints_tokenizer(model, out)
        checksums = {} if tokenizer is None else {name: _checksum(staging / name) for name in _save(tokenizer, staging)}
        names = _save(model, staging)
        require_free(names)
        out.mkdir(exist_ok=True)
        # First with the earlier files too, so that an export which is cut short can be made again.
        write_json(out / _DESCRIPTION, origin | {"files": sorted(names | earlier)})
        for name in names:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            # safetensors makes its file private. The folder's mode shows the umask.
            (staging / name).chmod(staging.stat().st_mode & 0o666)
            (staging / name).replace(out / name)
        for name in earlier - names - {_DESCRIPTION}:
            (out / name).unlink(missing_ok=True)
        write_json(out / _DESCRIPTION, origin | {"files": sorted(names), "tokenizer": checksums})
    return out / _DESCRIPTION


def _save(part: Any, folder: Path) -> set[str]:
    """Returns the names of all the files that the folder then has."""
    with users_code(f"{type(part).__name__}.save_pretrained failed"):
        part.save_pretrained(str(folder))
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def _checksum(path: Path) -> str:
    return hashlib.sha256(read_regular(path)).hexdigest()


def _name_classes(model: Any, classes: tuple[Any, ...]) -> None:
    """Classes that are only numbered leave any names that the model has."""
    config = getattr(model, "config", None)
    if config and classes != tuple(range(len(classes))) and getattr(config, "num_labels", None) == len(classes):
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {label: number for number, label in config.id2label.items()}


def _pretrained_model(module: Any, changed: list[str], run: str) -> Any:
    """The module, or the one inside it that has `save_pretrained`. Says which `changed` tensors that leaves out."""
    found: dict[str, Any] = {}
    for path, each in module.named_modules():  # a module comes before those inside it
        if hasattr(each, "save_pretrained") and not any(not outer or path.startswith(f"{outer}.") for outer in found):
            found[path] = each
    trained = {path: each for path, each in found.items() if any(name.startswith(f"{path}.") for name in changed)}
    found = trained or found
    if not found:
        raise InputError(f"The model of {run} holds no transformers or peft model. Export it as .safetensors.")
    if len(found) > 1:
        raise InputError(
            f"The model of {run} holds several pretrained models: {some(list(found), 4)}. Save the one you want in "
            "Python, as in mlrun.load(RUN).module.NAME.save_pretrained(DIR)."
        )
    (model,) = found.values()
    written = {tensor.data_ptr() for tensor in _saved_tensors(model)}
    tensors = module.state_dict()
    if lost := [name for name in changed if tensors[name].data_ptr() not in written]:
        log.warning(
            "save_pretrained leaves out %s, which the run has changed, so the export gives other outputs than the run. "
            "A .safetensors export has them all.",
            some(lost, 4),
        )
    return model


def _saved_tensors(model: Any) -> list[Any]:
    if not hasattr(model, "peft_config"):
        return [*model.parameters(), *model.buffers()]
    from peft import get_peft_model_state_dict

    adapters = (get_peft_model_state_dict(model, None, name, save_embedding_layers=False) for name in model.peft_config)
    return [tensor for adapter in adapters for tensor in adapter.values()]


def _earlier_files(out: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        description = json.loads(read_regular(out / _DESCRIPTION))
        inside = {name for name in description["files"] if (out / name).resolve().is_relative_to(out.resolve())}
        tokenizer = dict(description["tokenizer"]) if "tokenizer" in description else {}
        present = {name for name in inside & set(tokenizer) if (out / name).is_file()}
        if any(_checksum(out / name) != tokenizer[name] for name in present):  # the user has saved theirs over it
            inside -= present
        return inside | {_DESCRIPTION} if "mlrun" in description else set()
    return set()


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A folder on the file system of `out`."""
    real = Path(os.path.realpath(out))
    staging = partial_path(real / "export" if real.is_dir() else real)
    try:
        staging.mkdir(parents=True)
        yield staging
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}. Choose another --out.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
