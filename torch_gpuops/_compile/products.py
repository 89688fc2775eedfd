"""The rewrite of dense products. A rewrite returns whether it replaced the node."""

from torch.fx import Node

from .._core.arguments import FLOATS
from .._core.inductor import traced_value
from .._core.torch_compat import traced_size
from .._ops.gemm import MATMUL
from .._switch.choice import wins_batched, wins_misaligned, wins_product, wins_with_activation
from .activations import activation_after
from .nodes import Builder, aten, calls, tensor_at


def rewrite_product(node: Node, only_misaligned: bool = False) -> bool:
    if node.kwargs or not calls(node, aten.mm.default, aten.addmm.default, aten.bmm.default):
        return False
    result = tensor_at(node, FLOATS)
    if result is None or any(tensor_at(each, (result.dtype,)) is None for each in node.args):
        return False
    *bias, a, b = node.args
    left, right = traced_value(a), traced_value(b)
    sizes = traced_size(left.shape[-2]), traced_size(right.shape[-1]), traced_size(left.shape[-1])
    setting, after = (result.device, result.dtype, sizes), None
    if only_misaligned:
        wins = result.dim() == 2 and wins_misaligned(sizes, left, right, result)
    elif result.dim() == 3:
        wins = wins_batched(*setting)
    else:
        after = activation_after(node) if wins_with_activation(*setting) else None
        is_nt = traced_size(right.stride(0)) == 1
        wins = bool(after) or wins_product(*setting, transposed=is_nt, trains=False, compiled=True)
    if not wins:
        return False
    build = Builder(node)
    call = a, b, bias[0] if bias else None, False, False, after.name if after else "none"
    product = build(MATMUL.overload, *call)
    if not build.replace(product):
        return False
    if after:
        after.result.replace_all_uses_with(product if after.source is node else after.source)
    return True
