"""Which matrices of a torch model are embeddings or output layers, by the backward graph of its loss."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from mlrun.optim.matrices import Use, outer_matrices

_PRODUCT = re.compile(r"Mm|Addmm|Bmm|Baddbmm|Addbmm|Mv|Addmv|Linear|Trilinear|.*Conv|.*Rnn|.*Lstm")
_VIEW = re.compile(
    r"(T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Expand|Squeeze|Unsqueeze|Slice|Select|Split|SplitWithSizes"
    r"|Unbind|Cat|Stack|Clone|ToCopy|Alias|Flip|WeightNormInterface)Backward"
)


def outer_in_graph(loss: torch.Tensor, parameters: Mapping[str, torch.Tensor]) -> set[str]:
    names = {id(each): name for name, each in parameters.items() if each.ndim > 1 and 1 < len(each) < each.numel()}

    def use_of(node: Any) -> Use:
        operands = [each for each, _ in node.next_functions]
        if _PRODUCT.match(node.name()):
            return Use("product", operands)
        if isinstance(node, BackwardCFunction):  # its arithmetic cannot be seen, so a matrix that it takes decides
            return Use("product", [each for each in operands if each is not None])
        matrix = names.get(id(getattr(node, "variable", None)))
        return Use("view" if _VIEW.match(node.name()) else "other", operands, matrix)

    return outer_matrices(loss.grad_fn, use_of)
