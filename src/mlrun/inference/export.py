"""`mlrun export`: the model in one file, and beside it a JSON file that says how to feed and read it."""

import dataclasses
import importlib.util
import logging
from pathlib import Path
from typing import Any

import numpy as np

import mlrun
from mlrun.config.interpolation import map_leaves
from mlrun.errors import InputError
from mlrun.files import to_json
from mlrun.outputs.writing import format_of, writing
from mlrun.redaction import for_sharing
from mlrun.tasks.predictor import Predictor, predictor_class, predictor_for
from mlrun.tasks.saved_run import SavedRun

log = logging.getLogger(__name__)

TOLERANCE = 1e-5  # of the largest output
_WRONG = 1e-3  # rounding does not explain this much
_MAX_ONNX_BYTES = 2**31 - 2**24

_RECIPES = {
    "arrays": "Feed the arrays as training was given them.",
    "standardise": "x = (pixel - mean) / std.",
    "images": "Decode to `shape` (channels, height, width) as mlrun does; x = (pixel / 255 - mean) / std by channel.",
    "text": "x is `context` token numbers: UTF-8 bytes, or places in `vocabulary`, where 0 is any other character.",
    "table": (
        "For each of `columns` that is not a category, in order: (value - mean) / std, or 0 if it is missing; then, if "
        "`flag_missing`, 1 if it is missing; then the sine and cosine of its phase in each of `cycles`. With `limits` "
        "[a, b, c, d], a value outside a to d is scaled as the mean, and any other is first clipped to b to c. A "
        "date's value is seconds since 1970, and a time's is seconds. Then each category column, in order, one-hot "
        "over its `categories`."
    ),
}


def export(saved: SavedRun, out: Path) -> dict[str, Any]:
    """Returns what `--json` prints."""
    form, beside = format_of(out, (".safetensors", ".onnx")), description_path(out)
    with saved.importing_code():
        content, error = _onnx(saved) if form == ".onnx" else (predictor_class(saved).weights_file(saved), None)
    with writing(out) as file, writing(beside) as description:
        file.write(content)
        description.write((to_json(_description(saved, form), indent=2) + "\n").encode())
    files = {"out": str(out.absolute()), "description": str(beside.absolute())}
    return {"id": saved.run.id, "step": saved.checkpoint.step, **files, "difference": error}


def description_path(out: Path) -> Path:
    return Path(f"{out}.json")


def _description(saved: SavedRun, form: str) -> dict[str, Any]:
    task, scaled = saved.described["task"], "std" in saved.preprocessing.get("target", ())
    meaning = "As the model returns them."
    if task == "classification":
        meaning = "Logits: softmax over `classes`, or the sigmoid of a lone logit and of each yes-or-no label."
    elif scaled:
        meaning = "The target is prediction * preprocessing.target.std + preprocessing.target.mean."
    inputs = (_in_float32(saved) if form == ".onnx" else saved).zeros("x", 0)
    return {
        "mlrun": mlrun.__version__,
        "run": saved.run.id,
        "checkpoint": saved.which,
        "step": saved.checkpoint.step,
        "model": map_leaves(saved.config.tree()["model"], for_sharing),
        "inputs": {name: {"shape": ["batch", *x.shape[1:]], "dtype": x.dtype.name} for name, x in inputs.items()},
        "to_prepare_inputs": _RECIPES.get(saved.data_kind),
        "to_read_outputs": meaning,
        **{key: saved.described[key] for key in ("task", "classes", "preprocessing")},
    }


def _in_float32(saved: SavedRun) -> SavedRun:
    arrays = {
        name: spec | {"dtype": spec["dtype"].replace("float64", "float32")}
        for name, spec in saved.described["arrays"].items()
    }
    config = dataclasses.replace(saved.config, dtype="float32")
    return dataclasses.replace(saved, config=config, described=saved.described | {"arrays": arrays})


def _onnx(saved: SavedRun) -> tuple[bytes, float]:
    saved.require_inputs("feed an ONNX model")
    if missing := [name for name in predictor_class(saved).onnx_needs if not importlib.util.find_spec(name)]:
        raise InputError(f"ONNX export needs {', '.join(missing)}. In mlrun's clone, run: pip install '.[onnx]'")
    if saved.config.dtype == "float64":
        log.warning("The ONNX model is in float32, since runtimes lack many float64 operators.")
        saved = _in_float32(saved)
    predictor = predictor_for(saved)
    if sum(array.nbytes for array in predictor.weights.values()) > _MAX_ONNX_BYTES:
        raise InputError("An ONNX file holds under 2 GB, and these weights are more. Export them as .safetensors.")
    model = predictor.to_onnx()
    model.producer_name, model.producer_version = "mlrun", mlrun.__version__
    content = model.SerializeToString()
    return content, _difference(predictor, content)


def _difference(predictor: Predictor, content: bytes) -> float:
    """Between onnxruntime's outputs and mlrun's, as a share of the largest, at sizes that were not traced."""
    import onnxruntime  # type: ignore[import-untyped]

    options, worst = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for rows in (1, 4):
        x = predictor.random_inputs(rows)
        expected = predictor.outputs(x)
        try:
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            found = session.run(list(expected), {each.name: x[each.name] for each in session.get_inputs()})
        except Exception as error:  # onnxruntime's own share no base class
            raise InputError(f"onnxruntime cannot run this model: {error} Export it as .safetensors.") from error
        for ours, theirs in zip(expected.values(), found, strict=True):
            finite = np.isfinite(ours)
            ours = np.where(finite, ours, 0).astype(np.float64)
            gap = np.abs(ours - np.where(finite, theirs, 0)).max() if ours.shape == theirs.shape else np.inf
            worst = max(worst, float(np.nan_to_num(gap, nan=np.inf)) / (float(np.abs(ours).max()) or 1))
    if worst > _WRONG:
        raise InputError(
            f"The ONNX model's outputs differ from mlrun's by {worst:.1g} of the largest, so it was not written. "
            "Make the model treat every batch alike, or export its weights as .safetensors."
        )
    if worst > TOLERANCE:
        log.warning("Rounding moves this model's outputs by %.1g of the largest under onnxruntime.", worst)
    return worst
