"""What a report draws of a run's predictions. A report never runs code from a folder, and never downloads."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from mlrun.checks.progress import quietly
from mlrun.config.files import read_tree
from mlrun.config.interpolation import leaves
from mlrun.config.recorded import read_config
from mlrun.config.search import GROUPS
from mlrun.errors import InputError
from mlrun.runs.evaluation import kept_outcomes
from mlrun.runs.run import Run
from mlrun.tasks.kinds import recorded_kind

# A report takes a quick look at the columns' importance, and none where there are too many for that.
_SHUFFLED_ROWS, _REPEATS, _FEWEST_ROWS = 60_000, 2, 100


def outcomes_for(run: Run) -> tuple[dict[str, Any], str | None]:
    """By split, and why there are none if there could be."""
    kept, config = kept_outcomes(run), read_config(run.dir)
    is_table = config.get("data.name") == "table"
    if not run.best or (kept and ("importance" in kept or not is_table)):
        return kept, None
    kind = recorded_kind(run.record.tier, run.record.data)
    if not config or config.get("data.name") == "text" or kind.computes_loss:  # then mlrun scores no predictions
        return {}, None
    try:
        with quietly():  # what loading the data says was said when the run began
            found, note = _computed(run)
    except (InputError, MemoryError) as error:
        found, note = {}, f"Predictions are not drawn. {error}"
    return kept | found, None if kept else note


def _computed(run: Run) -> tuple[dict[str, Any], str | None]:
    import platformdirs

    from mlrun.engines.numpy.engine import NumpyEngine
    from mlrun.inference.ensemble import Ensemble
    from mlrun.inference.evaluate import evaluate_splits
    from mlrun.inference.importance import Effort
    from mlrun.tasks.saved_run import read_saved

    if beyond := _what_it_needs(run.dir):
        return {}, f"This run {beyond}. `mlrun eval` adds its predictions."
    saved = read_saved(run)
    data: Any = saved.config.data
    if hasattr(data, "mirror") and not data.root:  # with a root, a set that is absent is not fetched
        system = data.system_folder if not data.mirror else None
        root = system if system and system.is_dir() else platformdirs.user_cache_path("mlrun") / data.name
        data = dataclasses.replace(data, root=str(root))
    # NumPy, since another engine's settings can name a program to start.
    config = dataclasses.replace(saved.config, data=data, engine=NumpyEngine())
    columns = len(saved.preprocessing.get("columns", ())) if saved.data_kind == "table" else 0
    rows = _SHUFFLED_ROWS // (_REPEATS * columns) if columns else 0
    effort = Effort(min(rows, 2000), _REPEATS) if rows >= _FEWEST_ROWS else None
    return evaluate_splits(Ensemble([dataclasses.replace(saved, config=config)]), importance=effort).outcomes, None


def _what_it_needs(folder: Path) -> str | None:
    """Told before the config is composed, which would resolve its interpolations and follow it into other files."""
    tree = read_tree(folder / "config.yaml")
    flat = dict(leaves(tree))
    if any(key.endswith("._target_") and not key.startswith(("vars.", "sweep.")) for key in flat):
        return "has code of its own, which a report never executes"
    if any("${" in str(value) for value in flat.values()):
        return "has a ${...} in its config, which a report never resolves"
    names = [tree[group].get("name") if isinstance(tree.get(group), dict) else None for group in GROUPS]
    spelt_out = all(isinstance(name, str) and name.isidentifier() for name in names)
    has_options = any(os.path.lexists(folder / group) for group in GROUPS)
    if not spelt_out or has_options or {"defaults", "experiment"} & tree.keys():
        return "has a config that refers to other files, which a report never follows"
    return None
