"""Subclasses of PyTorch's modules. One of the same name has its arguments, state and results."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._ops.gemm import MATMUL as _MATMUL
from ._ops.quantized import Quantized as _Quantized
from ._switch import bag_lists as _bag_lists
from ._switch import embeddings as _embeddings
from ._switch import linear as _linear
from ._switch.packed import PackedWeights as _PackedWeights
from ._switch.steps import attempt as _attempt

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBags", "Linear", "QuantizedLinear"]

# These call their parents by name, not through super(): a wrapper may hold one's bound forward
# after `restore` has changed the module's class back.


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` on matmul, for the calls that it makes faster."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear.linear(self, input, torch.nn.Linear, "torch.nn")

    def _reasons_at_best(self) -> list[str | None]:
        return _linear.reasons_at_best(self, True)


class Embedding(torch.nn.Embedding):
    """``torch.nn.Embedding`` on gather, with a dense gradient that has the same bits every run."""

    _why_unmatched = _embeddings.why_unmatched
    _reasons_at_best = _embeddings.reasons_at_best

    def forward(self, input: Tensor) -> Tensor:
        result = _attempt(_embeddings.why_not_lookup(self, input), _embeddings.look_up, self, input)
        return torch.nn.Embedding.forward(self, input) if result is None else result


class EmbeddingBag(torch.nn.EmbeddingBag):
    """``torch.nn.EmbeddingBag`` on gather_reduce.

    ``mode="max"`` is PyTorch's own, which gives a tie's whole gradient to its first entry.
    """

    _why_unmatched = _embeddings.why_unmatched
    _reasons_at_best = _embeddings.reasons_at_best

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        call = self, input, offsets, per_sample_weights
        result = _attempt(_embeddings.why_not_bags(*call), _embeddings.reduce_bags, *call)
        return torch.nn.EmbeddingBag.forward(*call) if result is None else result


class EmbeddingBags(torch.nn.ModuleList):
    """A ``ModuleList`` of ``nn.EmbeddingBag``s, whose call looks all of them up and concatenates.

    It keeps their parameters, and a ``ModuleList``'s keys. A bag with an option or a hook that
    ``embedding_bags`` cannot match is called by itself.
    """

    _stands_alone = True

    def __init__(self, bags: Iterable[torch.nn.Module]) -> None:
        super().__init__(bags)

    def forward(
        self,
        input: Tensor | Sequence[Tensor],
        offsets: Tensor | Sequence[Tensor | None] | None = None,
        per_sample_weights: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Tensor:
        """Takes flat ids with ``bags * batch + 1`` offsets from 0, as FBGEMM and
        ``KeyedJaggedTensor`` hold them, or lists of what each bag would take."""
        return _bag_lists.look_up(list(self), input, offsets, per_sample_weights)


class QuantizedLinear(_PackedWeights, torch.nn.Linear):
    """A linear layer on a ``Quantized`` [N, K], which does not train.

    Its ``state_dict`` has ``values``, ``scales`` and any ``bias``. A cast, such as ``half()``,
    leaves the first two as they are.
    """

    def __init__(self, weight: _Quantized, bias: Tensor | None = None) -> None:
        if not (isinstance(weight, _Quantized) and weight.values.dim() == 2):
            found = list(weight.shape) if isinstance(weight, _Quantized) else type(weight).__name__
            raise TypeError(
                f"gpuops::QuantizedLinear: weight must be a Quantized [N, K], not {found}"
            )
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self._hold(
            {"weight": weight}, torch.get_default_dtype() if bias is None else bias.dtype, None
        )
        is_plain = bias is not None and not isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", torch.nn.Parameter(bias) if is_plain else bias)  # type: ignore[arg-type]
        with torch.no_grad():
            self.forward(self._like.new_empty(0, self.in_features))  # type: ignore[operator]  # for its checks

    @property
    def weight(self) -> _Quantized:  # type: ignore[override]
        return self._held("weight")

    def forward(self, input: Tensor) -> Tensor:
        buffers = self._buffers
        packing = buffers["scales"], self.format
        return _MATMUL(input, buffers["values"], self.bias, False, True, "none", *packing)

    def reset_parameters(self) -> None:
        """There is nothing to draw again."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"
