"""A run's stochastic program, built again with the weights that it learnt."""

import numpy as np

from mlrun.autograd.context import FLOAT, setting
from mlrun.errors import users_code
from mlrun.stochastic import Program
from mlrun.stochastic.program import trained_ops
from mlrun.stochastic.surrogate import Surrogate
from mlrun.tasks.predictor import Predictor, require_fit
from mlrun.tasks.rollouts.task import build_program


class RolloutPredictor(Predictor):
    def program(self) -> Program:
        saved = self.saved
        with setting(FLOAT, np.dtype(saved.config.dtype)), users_code("model"):
            program = build_program(saved.config, {"run:dir": str(saved.run.dir)})
            holder = Surrogate([], trained_ops(program))
        built = {f"model/{path}": array for path, array in holder.state_dict().items()}
        require_fit(built, self.weights, saved)
        holder.load({name: self.weights[name].copy() for name in built})
        return program
