"""Stochastic compute graphs: async programs that sample, branch and await black boxes, and their gradients."""

from mlrun.stochastic.autodiff import ModuleOp, ParamOp, TensorOp
from mlrun.stochastic.basic import ConfigOp, FxnOp, MSELossOp, StopGradOp, assign_constant_grads, assign_default_grads
from mlrun.stochastic.estimators import compute_batch_grads
from mlrun.stochastic.ops import GradInType, Op, OpCtx, OpResult, ResultOrValue
from mlrun.stochastic.program import Program
from mlrun.stochastic.runs import CallID, compute_graph, eval_mode, get_call_id, is_training, rng
from mlrun.stochastic.sampling import Bernoulli, Categorical, Normal, Poisson, ScoreOp
from mlrun.stochastic.torch_ops import TorchOp, TorchParamBackwardEstimator

__all__ = [
    "Bernoulli", "CallID", "Categorical", "ConfigOp", "FxnOp", "GradInType", "MSELossOp", "ModuleOp", "Normal", "Op",
    "OpCtx", "OpResult", "ParamOp", "Poisson", "Program", "ResultOrValue", "ScoreOp", "StopGradOp", "TensorOp",
    "TorchOp", "TorchParamBackwardEstimator", "assign_constant_grads", "assign_default_grads", "compute_batch_grads",
    "compute_graph", "eval_mode", "get_call_id", "is_training", "rng",
]  # fmt: skip
