"""Subclasses of PyTorch's optimizers, with the same arguments, state and results.

All sparse gradients are sorted, summed and applied together. The time follows the rows that were
touched, and the host never waits for the device.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._core.arguments import FLOATS
from ._core.torch_compat import add_one_to_each, step_without_hooks, stored_parts
from ._ops.segments import against
from ._switch.choice import has_kernels

__all__ = ["Adagrad", "SparseAdam"]

_Group = dict[str, Any]
_State = dict[str, Any]
# A device and a dtype. Tables of one kind share a call.
_Kind = tuple[torch.device, torch.dtype]
_MAX_COUNT = 2**31
_BY_PYTORCH = "in PyTorch's operators"


def _kind_of(parameter: Tensor, gradient: Tensor, *states: Tensor) -> _Kind | None:
    """None unless our kernels can update it and these states, which have its shape."""
    if type(gradient) is not Tensor or not gradient.is_sparse or gradient.sparse_dim() != 1:
        return None
    device, dtype = parameter.device, parameter.dtype
    if type(parameter) not in (torch.nn.Parameter, Tensor) or parameter.is_sparse:
        return None
    for each in states:
        if not (each.is_contiguous() and each.dtype is dtype and each.device == device):
            return None
    is_ours = gradient.dtype is dtype and dtype in FLOATS and has_kernels(device)
    return (device, dtype) if is_ours and parameter.is_contiguous() else None


def _update(
    rule: str, group: _Group, tables: list[Tensor], states: list[list[Tensor]], rates: list[float]
) -> None:
    """In one call, unless the tables' rows or their ids outgrow 32 bits."""
    ids, terms = zip(*[stored_parts(table.grad) for table in tables], strict=True)  # type: ignore[arg-type]
    counts = sum([table.shape[0] for table in tables]), sum(map(Tensor.numel, ids))
    if max(counts) >= _MAX_COUNT and len(tables) > 1:
        for half in (slice(0, None, 2), slice(1, None, 2)):
            _update(rule, group, tables[half], [each[half] for each in states], rates[half])
        return
    written = [each for state in states for each in state]
    options = group["eps"], *map(float, group.get("betas", (0, 0))), group.get("maximize", False)
    torch.ops.gpuops._update_rows.default(tables, written, ids, terms, rule, rates, *options)
    torch.autograd.graph.increment_version(tables + written)


class _SparseTogether(torch.optim.Optimizer):
    """It comes before PyTorch's class, which gets every parameter that has no kind."""

    _parent: type[torch.optim.Optimizer]

    def _kind(self, group: _Group, parameter: Tensor, gradient: Tensor, state: _State) -> Any:
        raise NotImplementedError

    def _apply(self, group: _Group, kind: Any, tables: list[Tensor], states: list[_State]) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        ours, theirs = [], []
        for group in self.param_groups:
            shares: dict[Any, tuple[list[Tensor], list[_State]]] = defaultdict(lambda: ([], []))
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    state = self.state[parameter]
                    parameters, states = shares[self._kind(group, parameter, gradient, state)]
                    parameters.append(parameter)
                    states.append(state)
            if None in shares:
                theirs.append(group | {"params": shares.pop(None)[0]})
            ours += [(group, kind, *share) for kind, share in shares.items()]
        if theirs:
            # The parent sees the same state, and only its own parameters.
            parent = object.__new__(self._parent)
            vars(parent).update(vars(self), param_groups=theirs)
            step_without_hooks(parent)
        with torch.no_grad():
            for share in ours:
                self._apply(*share)
        return loss


def _row_sums_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _row_means(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(min(values.dim(), 1)).mean(-1)


def _step_rowwise(group: _Group, parameter: Tensor, sums: Tensor, rate: float) -> None:
    """In PyTorch's operators, for a dense gradient or a layout that our kernels do not take."""
    gradient: Any = parameter.grad
    rows: Any = ...
    if gradient.is_sparse:
        if group["weight_decay"]:
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        gradient = gradient.to(sums.dtype).coalesce()
        by_row = gradient.sparse_dim() == 1
        rows, gradient = (
            (gradient.indices()[0], gradient.values()) if by_row else (..., gradient.to_dense())
        )
    gradient = gradient.to(sums.dtype) * (-1 if group["maximize"] else 1)
    if group["weight_decay"]:
        gradient.add_(parameter, alpha=group["weight_decay"])
    sums[rows] += _row_means(gradient.square())
    scale = sums[rows].sqrt() + group["eps"]
    steps = against(torch.where(scale == 0, 0, rate / scale), gradient)
    parameter[rows] = (parameter[rows] - steps * gradient).to(parameter.dtype)


class Adagrad(_SparseTogether, torch.optim.Adagrad):
    """``torch.optim.Adagrad``. With ``rowwise=True`` it keeps one sum for each row of a parameter:
    that of the row's mean squared gradient, in float32 or finer."""

    _parent = torch.optim.Adagrad

    def __init__(self, params: Any, *arguments: Any, rowwise: bool = False, **options: Any) -> None:
        # The parent would allocate a sum for each value, so it only checks the options.
        super().__init__([{"params": []}], *arguments, **options)
        defaults = self.defaults | ({"rowwise": True} if rowwise else {})
        torch.optim.Optimizer.__init__(self, params, defaults)

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        is_rowwise, parameters = group.get("rowwise"), group["params"]
        if is_rowwise and (
            group["fused"] or group["differentiable"] or any(map(torch.is_complex, parameters))
        ):
            self.param_groups.pop()
            raise ValueError("gpuops::Adagrad: rowwise cannot be fused, differentiable or complex")
        if is_rowwise:
            for each in parameters:
                self._settle_row_sums(each, self.state[each])
        elif parameters:
            names = "initial_accumulator_value", "differentiable"
            options = {name: self.defaults[name] for name in names}
            self.state.update(
                torch.optim.Adagrad(parameters, fused=group["fused"], **options).state
            )

    def _settle_row_sums(self, parameter: Tensor, state: _State) -> None:
        """Makes them if they are missing. They follow a parameter that was cast or moved."""
        dtype = _row_sums_dtype(parameter)
        if not state:
            start = self.defaults["initial_accumulator_value"]
            sums = parameter.new_full(parameter.shape[:1], start, dtype=dtype)
            state.update(step=torch.tensor(0.0, device="cpu"), sum=sums)
        elif state["sum"].dtype is not dtype or state["sum"].device != parameter.device:
            state["sum"] = state["sum"].to(parameter.device, dtype)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A row-wise group stays so, and takes the row means of sums that were not."""
        were_rowwise = [group.get("rowwise") for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, saved, was in zip(
            self.param_groups, state_dict["param_groups"], were_rowwise, strict=True
        ):
            if not (was or group.get("rowwise")):
                continue
            group["rowwise"] = True
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                # The parent has rounded these to the parameter's dtype.
                if state := state_dict["state"].get(key):
                    sums = state["sum"].to(parameter.device, _row_sums_dtype(parameter))
                    self.state[parameter]["sum"] = _row_means(sums)

    def _kind(self, group: _Group, parameter: Tensor, gradient: Tensor, state: _State) -> Any:
        if group.get("rowwise"):
            self._settle_row_sums(parameter, state)
            return (not group["weight_decay"] and _kind_of(parameter, gradient)) or _BY_PYTORCH
        if group["weight_decay"] or group["fused"] or self.defaults["differentiable"] or not state:
            return None
        return _kind_of(parameter, gradient, state["sum"])

    def _apply(self, group: _Group, kind: Any, tables: list[Tensor], states: list[_State]) -> None:
        steps, sums = ([state[name] for state in states] for name in ("step", "sum"))
        add_one_to_each(steps)
        rate, decay = float(group["lr"]), group["lr_decay"]
        rates = [rate / (1 + (step.item() - 1) * decay) if decay else rate for step in steps]
        if kind is _BY_PYTORCH:
            for each in zip(tables, sums, rates, strict=True):
                _step_rowwise(group, *each)
        else:
            _update("rowwise" if group.get("rowwise") else "adagrad", group, tables, [sums], rates)


class SparseAdam(_SparseTogether, torch.optim.SparseAdam):
    """``torch.optim.SparseAdam``."""

    _parent = torch.optim.SparseAdam
    _MOMENTS = "exp_avg", "exp_avg_sq"

    def _kind(self, group: _Group, parameter: Tensor, gradient: Tensor, state: _State) -> Any:
        return _kind_of(parameter, gradient, *[state[name] for name in self._MOMENTS if state])

    def _apply(self, group: _Group, kind: Any, tables: list[Tensor], states: list[_State]) -> None:
        rate, first, second = map(float, (group["lr"], *group["betas"]))
        rates = []
        for table, state in zip(tables, states, strict=True):
            if not state:
                state.update(step=0, **{name: torch.zeros_like(table) for name in self._MOMENTS})
            step = state["step"] = state["step"] + 1
            rates.append(rate * math.sqrt(1 - second**step) / (1 - first**step))
        moments = [[state[name] for state in states] for name in self._MOMENTS]
        _update("adam", group, tables, moments, rates)
