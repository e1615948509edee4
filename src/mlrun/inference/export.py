"""`mlrun export`: the model in one file, and beside it a JSON file that says how to feed and read it."""

import dataclasses
import importlib.util
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import mlrun
from mlrun.config.interpolation import map_leaves
from mlrun.errors import InputError
from mlrun.files import to_json
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.heads import calibration_of, warn_if_uncalibrated
from mlrun.outputs.writing import format_of, writing
from mlrun.redaction import for_sharing
from mlrun.runs.tensor_file import arrays_to_bytes
from mlrun.tasks.predictor import exported_weights, predictor_class
from mlrun.tasks.saved_run import SavedRun

if TYPE_CHECKING:
    from mlrun.inference.onnx_model import Check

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
        "over its `categories`. Then a weight for each of the `terms` of each text column, which only mlrun can hash."
    ),
}


_RAW_INPUTS = (
    "A float32 for each number, with NaN for a missing one: in the column's `unit` if it has one, but 45% as 0.45. A "
    "string for each category and each yes or no, with the empty string for a missing one. A float64 for each date and "
    "time, with NaN for a missing one: a date's seconds since 1970, in UTC if it has a zone, and a time's seconds."
)
_RAW_OUTPUTS = "As `mlrun predict` gives them. `probabilities` has a column for each class, `quantiles` for each level."
_CALIBRATION = (
    " With a `calibration`, logits first become logits * scale + shift, where a lone logit z is (0, z); and each "
    "quantile's distance from the median becomes distance * stretch + margin."
)


def export(
    model: Ensemble, out: Path, raw: bool = False, threshold: float | None = None
) -> tuple[Ensemble, float | None]:
    """Returns the members that the file holds, and how far onnxruntime's outputs are from mlrun's."""
    form, error = format_of(out, (".safetensors", ".onnx")), None
    if raw and form != ".onnx":
        raise InputError(f"--raw writes ONNX. Give --out {out.with_suffix('.onnx')}.")
    if threshold is not None and not raw:
        raise InputError("--threshold needs --raw, since only that file decides on a class. Add it.")
    model.check_threshold(threshold)
    with model.first.importing_code():
        if form == ".onnx":
            model, content, error = _onnx(model, raw, threshold)
        else:
            if not model.asked:
                model = model.alone_unless_asked("Weights are for one model", "Add --ensemble for all.")
            content = _weights(model)
    described = _description(model, form) | (_raw_description(model, threshold) if raw else {})
    with writing(out) as file, writing(description_path(out)) as description:
        file.write(content)
        description.write((to_json(described, indent=2) + "\n").encode())
    return model, error


def _weights(model: Ensemble) -> bytes:
    if model.is_single:
        return predictor_class(model.first).weights_file(model.first)
    weights = ((member.run.dir.name, exported_weights(member)) for member in model.members)
    return arrays_to_bytes({f"{trial}.{name}": array for trial, each in weights for name, array in each.items()})


def description_path(out: Path) -> Path:
    return Path(f"{out}.json")


def _description(model: Ensemble, form: str) -> dict[str, Any]:
    saved, levels = model.first, model.heads[0].levels
    inputs = (_in_float32(saved) if form == ".onnx" else saved).zeros("x", 0)
    unapplied = form != ".onnx" and any(map(calibration_of, model.members))
    members = {
        member.run.dir.name: {"preprocessing": member.preprocessing}
        | ({"calibration": calibration_of(member)} if unapplied else {})
        for member in model.members
    }
    return {
        "mlrun": mlrun.__version__,
        "run": saved.run.id,
        "checkpoint": saved.which,
        "step": saved.checkpoint.step,
        "model": map_leaves(saved.config.tree()["model"], for_sharing),
        "inputs": {name: {"shape": ["batch", *x.shape[1:]], "dtype": x.dtype.name} for name, x in inputs.items()},
        "to_prepare_inputs": _RECIPES.get(saved.data_kind),
        "to_read_outputs": _meaning(model) + (_CALIBRATION if unapplied else ""),
        **{key: saved.described[key] for key in ("task", "classes")},
        **({"levels": levels} if levels else {}),
        **members[saved.run.dir.name],
        **({} if model.is_single else {"members": members}),
    }


def _meaning(model: Ensemble) -> str:
    head = model.heads[0]
    if len(model.heads) > 1:
        return "For each of preprocessing.target.parts in turn: a logit for each class, or (target - mean) / std."
    if head.task == "classification":
        return "Logits: softmax over `classes`, or the sigmoid of a lone logit and of each yes-or-no label."
    layout = "As (rows, levels, targets), sorted along `levels`. " if head.levels else ""
    if head.std is None:
        return layout.strip() or "As the model returns them."
    return f"{layout}The target is prediction * preprocessing.target.std + preprocessing.target.mean."


def _raw_description(model: Ensemble, threshold: float | None) -> dict[str, Any]:
    from mlrun.inference.onnx_columns import TYPES

    types = {each["name"]: TYPES[each["kind"]] for member in model.members for each in member.preprocessing["columns"]}
    return {
        "inputs": {name: {"shape": ["rows"], "dtype": dtype} for name, dtype in types.items()},
        "to_prepare_inputs": _RAW_INPUTS,
        "to_read_outputs": _RAW_OUTPUTS,
        "threshold": threshold,
        **({"levels": model.heads[0].quantiles} if model.heads[0].levels else {}),
    }


def _in_float32(saved: SavedRun) -> SavedRun:
    arrays = {
        name: spec | {"dtype": spec["dtype"].replace("float64", "float32")}
        for name, spec in saved.described["arrays"].items()
    }
    config = dataclasses.replace(saved.config, dtype="float32")
    return dataclasses.replace(saved, config=config, described=saved.described | {"arrays": arrays})


def _onnx(model: Ensemble, raw: bool, threshold: float | None) -> tuple[Ensemble, bytes, float]:
    saved = model.first
    saved.require_inputs("feed an ONNX model")
    if missing := [name for name in predictor_class(saved).onnx_needs if not importlib.util.find_spec(name)]:
        raise InputError(f"ONNX export needs {', '.join(missing)}. In mlrun's clone, run: pip install '.[onnx]'")
    from mlrun.inference.onnx_model import plain_model, raw_model, shares_inputs

    warn_if_uncalibrated(saved)
    if not raw and not shares_inputs(model):
        model = model.alone_unless_asked("Each fold prepares its own x", "Add --raw for all of them.")
    if saved.config.dtype == "float64":
        log.warning("The ONNX model is in float32, since runtimes lack many float64 operators.")
        model = dataclasses.replace(model, members=list(map(_in_float32, model.members)))
    if sum(array.nbytes for each in model.predictors for array in each.weights.values()) > _MAX_ONNX_BYTES:
        raise InputError("An ONNX file holds under 2 GB, and these weights are more. Export them as .safetensors.")
    proto, checks = raw_model(model, threshold) if raw else plain_model(model)
    proto.producer_name, proto.producer_version = "mlrun", mlrun.__version__
    content = proto.SerializeToString()
    return model, content, _difference(content, checks, raw)


def _difference(content: bytes, checks: list["Check"], raw: bool) -> float:
    """Between onnxruntime's outputs and mlrun's, as a share of the largest."""
    import onnxruntime  # type: ignore[import-untyped]

    options, worst = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for x, expected in checks:
        try:
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            found = session.run(list(expected), {each.name: x[each.name] for each in session.get_inputs()})
        except Exception as error:  # onnxruntime's own share no base class
            raise InputError(f"onnxruntime cannot run this model: {error} Export it as .safetensors.") from error
        for ours, theirs in zip(expected.values(), found, strict=True):
            if raw and ours.dtype.kind != "f":  # a label, which rounding may tip where probabilities tie
                continue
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
