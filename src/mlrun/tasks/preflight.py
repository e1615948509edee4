"""Checks on a config that will run later or elsewhere. The user's modules are imported, but nothing is called."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from mlrun.config.schema import Config, Target
from mlrun.config.user_code import check_call, imported_files, importing_from
from mlrun.runs.record import Code, code_record
from mlrun.settings import SettingError
from mlrun.tasks.assemble import own_runner
from mlrun.tasks.init_from import weights_file
from mlrun.tasks.runner import OwnRunner
from mlrun.tasks.user_data import arguments_of


class Preflight(contextlib.ExitStack):
    def __init__(self, roots: Sequence[Path]) -> None:
        super().__init__()
        self._roots, self._importing = roots, False
        self.weights: dict[str, str] = {}
        self._own: OwnRunner | None = None

    def check(self, config: Config) -> None:
        if own := own_runner(config):
            runner = own(config)
            if not config.launcher.has_queue:  # a node may have programs that this machine lacks
                runner.check_runnable()
            self._own = self._own or runner
            return
        if not self._importing and config.uses_user_code:
            self._importing = True
            self.enter_context(importing_from(self._roots))
        sections = {key: (getattr(config, key), 0) for key in ("model", "data")} | {"loss": (config.loss, 2)}
        for key, (section, takes) in sections.items():
            if isinstance(section, Target):
                check_call(arguments_of(section) if key == "data" else section.keys, key, takes)
        for index, metric in enumerate(config.metrics):
            if isinstance(metric, Target):
                check_call({k: v for k, v in metric.keys.items() if k != "name"}, f"metrics.{index}", 2)
        for key in ("path", "val_path", "test_path"):
            if (path := getattr(config.data, key, None)) and not os.path.exists(path):
                raise SettingError(f"data.{key}", f"names {path}, which does not exist. Check the path.")
        # Found now, since `latest` will soon mean something else.
        if (reference := config.trainer.init_from) and reference not in self.weights:
            self.weights[reference] = str(weights_file(reference, Path(config.runs_dir)).absolute())

    def code(self) -> Code:
        if self._own:
            return self._own.code()
        return code_record(self._roots, imported_files(self._roots) if self._importing else {})
