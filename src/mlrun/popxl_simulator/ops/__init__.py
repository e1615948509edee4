"""The ops that `popxl.ops` offers: all that is imported here."""

# ruff: noqa: F401

from .arithmetic import (
    abs,
    add,
    add_,
    cast,
    ceil,
    clamp,
    clip,
    cos,
    div,
    exp,
    exp_,
    floor,
    fmod,
    gelu,
    gelu_,
    geluerf,
    geluerf_,
    increment_mod,
    increment_mod_,
    log,
    log2,
    maximum,
    mul,
    negate,
    pow,
    relu,
    relu_,
    sign,
    sin,
    sqrt,
    sub,
    swish,
    swish_,
    tanh,
)
from .calls import CallSiteInfo, call, call_with_info
from .control import conditional, repeat, repeat_with_info
from .indexing import dynamic_slice, dynamic_update, dynamic_update_, gather, onehot, scatter, tied_gather
from .layers import batch_norm_inference, group_norm, layer_norm, nll_loss, nll_loss_with_softmax_grad, softmax
from .logic import equal, greater, isfinite, isinf, isnan, logical_and, logical_not, logical_or, where
from .pools import average_pool, max_pool
from .printing import print_tensor
from .products import conv, matmul
from .randomness import dropout, random_normal, random_uniform, split_random_seed
from .reductions import (
    argmax,
    argmin,
    cumsum,
    l1,
    l2,
    lamb_square,
    logsum,
    logsumexp,
    max,
    mean,
    min,
    prod,
    sum,
    sumsquare,
)
from .shapes import (
    concat,
    detach,
    detach_,
    flatten,
    flatten_,
    identity,
    init,
    ipu_copy,
    rename,
    reshape,
    reshape_,
    slice,
    slice_,
    split,
    squeeze,
    subsample,
    transpose,
    transpose_,
)
from .transfers import host_load, host_store, remote_load, remote_load_, remote_store
from .var_updates import scaled_add, scaled_add_
