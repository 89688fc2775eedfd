"""explain: watches one call of a model, and reports what ran."""

import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .._core.operator import observed
from .modules import check_model, is_of_interest, is_switched, why_left
from .steps import LEFT_TO_LOSS, listeners

# The private operators that modules call, under the names that the manual has for their work.
_PUBLIC_NAMES = {
    "_edge_reduce": "gather_reduce",
    "_cross_entropy": "the loss of linear_cross_entropy",
    "_edge_dot": "Graph.dot",
    "_graph_reduce": "gather_reduce",
    "_graph_gather": "gather",
    "_padded_gather": "gather",
    "_graph_softmax": "segment_softmax",
}


class Explanation:
    """For each kind of module, how many calls ran on which operators, and why the rest did not."""

    def __init__(self, outcomes: dict[str, Counter[str]], is_compiled: bool) -> None:
        self._outcomes, self._is_compiled = outcomes, is_compiled

    def __repr__(self) -> str:
        lines = []
        for kind, outcomes in self._outcomes.items():
            total = outcomes.total()
            lines.append(f"{kind}: {total} call{'s' * (total != 1)}")
            lines += [f"  {count} {outcome}" for outcome, count in outcomes.most_common()]
        if lines and self._is_compiled:
            lines.append("This call was eager. A compiled one may leave more to the compiler.")
        return "\n".join(lines) or "No module ran that we have anything for."


class _Call(NamedTuple):
    module: Module
    operators: dict[str, None]  # in order of first use
    reasons: dict[str, None]

    def outcome(self) -> str | None:
        reasons = "; and ".join(self.reasons)
        if reasons == LEFT_TO_LOSS:
            return reasons
        if self.operators:
            rest = f" (not all of it, because {reasons})" if reasons else ""
            return f"on {', '.join(self.operators)}{rest}"
        if not is_of_interest(self.module):
            return f"not ours, because {reasons}" if reasons else None
        unheard = (
            "its forward skipped ours"
            if is_switched(self.module)
            else "accelerate has not switched it"
        )
        return f"not ours, because {reasons or why_left(self.module) or unheard}"


class _Watcher:
    """Gives each operator that runs, and each reason that is heard, to the innermost module."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self._calls: list[_Call] = []
        self._thread = threading.get_ident()

    def _is_watching(self) -> bool:
        return threading.get_ident() == self._thread and bool(self._calls)

    def enter(self, module: Module, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._calls.append(_Call(module, {}, {}))

    def leave(self, module: Module, *_: Any) -> None:
        if not (self._is_watching() and self._calls[-1].module is module):
            return
        if outcome := self._calls.pop().outcome():
            self.outcomes[type(module).__name__][outcome] += 1

    def hear(self, reason: str) -> None:
        if self._is_watching():
            self._calls[-1].reasons[reason] = None

    def observe(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        if not self._is_watching():
            return call(*arguments)
        torch.ops.gpuops._take_kernel_names()
        result = call(*arguments)
        name = _PUBLIC_NAMES.get(name, name)
        is_atens = "aten" in torch.ops.gpuops._take_kernel_names()
        self._calls[-1].operators[f"{name} (which handed it to ATen)" if is_atens else name] = None
        return result


def explain(model: Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls the model once. The result prints, for each kind of module, how many calls ran on
    which of our operators, and why the others did not.

    Call it as the model is really called, under the same ``no_grad`` or autocast, since those
    decide too. Compiled parts run eagerly.
    """
    check_model("explain", model)
    watcher = _Watcher()
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(register_module_forward_pre_hook(watcher.enter))
        stack.enter_context(register_module_forward_hook(watcher.leave, always_call=True))
        stack.enter_context(observed(watcher.observe))
        listeners.append(watcher.hear)
        stack.callback(listeners.remove, watcher.hear)
        # The wrapper that torch.compile returns would warn of those hooks.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        model(*args, **kwargs)
    return Explanation(
        watcher.outcomes, any(hasattr(each, "_orig_mod") for each in model.modules())
    )
