"""A report's confusion matrix or scatter plot. A report never runs code from a folder, and never downloads."""

import dataclasses
import logging
from typing import Any

import platformdirs

from mlrun.errors import InputError
from mlrun.results.viewing.entries import read_config
from mlrun.results.viewing.outcomes import kept_outcomes
from mlrun.runs.run import Run


def outcomes_for(run: Run) -> tuple[dict[str, Any], str | None]:
    """By split, and why there are none if there could be."""
    if (kept := kept_outcomes(run)) or not run.best:
        return kept, None
    config = read_config(run.dir)
    if config.get("data.name") in ("text", "rollouts") or run._record.get("tier") == "lightning" or not config:
        return {}, None
    logger = logging.getLogger("mlrun")
    level = logger.level
    logger.setLevel(logging.ERROR)  # what loading the data says was said when the run began
    try:
        return _computed(run)
    except InputError as error:
        return {}, f"Predictions are not drawn. {error}"
    finally:
        logger.setLevel(level)


def _computed(run: Run) -> tuple[dict[str, Any], str | None]:
    from mlrun.engines.numpy.engine import NumpyEngine
    from mlrun.results.using.evaluate import evaluate_splits
    from mlrun.results.using.saved import read_saved

    saved = read_saved(run)
    if saved.config.uses_own_code:
        return {}, "This run has code of its own, which a report never executes. `mlrun eval` adds its predictions."
    data: Any = saved.config.data
    if hasattr(data, "mirror") and not data.root:  # with a root, a set that is absent is not fetched
        system = data.system_folder if not data.mirror else None
        root = system if system and system.is_dir() else platformdirs.user_cache_path("mlrun") / data.name
        data = dataclasses.replace(data, root=str(root))
    # NumPy, since another engine's settings can name a program to start.
    config = dataclasses.replace(saved.config, data=data, engine=NumpyEngine())
    return evaluate_splits(dataclasses.replace(saved, config=config)).outcomes, None
