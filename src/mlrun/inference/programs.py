"""A run's stochastic program, built again with the weights that it learnt."""

import numpy as np

from mlrun.autograd.context import FLOAT, setting
from mlrun.errors import users_code
from mlrun.inference.network import require_fit
from mlrun.inference.saved import Saved
from mlrun.stochastic import Program
from mlrun.stochastic.program import trained_ops
from mlrun.stochastic.surrogate import Surrogate
from mlrun.tasks.rollouts import build_program


def trained_program(saved: Saved) -> Program:
    """Call it within `saved.own_code()`."""
    with setting(FLOAT, np.dtype(saved.config.dtype)), users_code("model"):
        program = build_program(saved.config, {"run:dir": str(saved.run.dir)})
        holder = Surrogate([], trained_ops(program))
    own = {f"model/{path}": array for path, array in holder.state_dict().items()}
    require_fit(own, saved.checkpoint.arrays, saved)
    holder.load({name: saved.checkpoint.arrays[name].copy() for name in own})
    return program
