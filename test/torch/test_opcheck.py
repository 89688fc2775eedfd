"""PyTorch's own checks of a custom operator, and Meta against real results."""

import torch
from support.devices import opcheck_tests
from support.samples import each_sample, over_values
from support.tensors import as_list, moved
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only


def layouts(results):
    return [(each.shape, each.stride(), each.dtype) for each in as_list(results)]


@each_sample()
def test_opcheck(sample, device):
    values, bind = over_values(sample.arguments(device=device))
    arguments = bind(lambda *arguments: arguments)(*values)
    results = torch.library.opcheck(sample.ours, arguments, test_utils=opcheck_tests(device))
    assert set(results.values()) == {"SUCCESS"}


@each_sample()
def test_meta_and_fake_results_have_the_real_layout(sample, device):
    arguments = sample.arguments(device=device)
    real = layouts(sample.ours(*arguments))
    assert layouts(sample.ours(*moved(sample.arguments(), "meta"))) == real
    with FakeTensorMode() as mode:
        fakes = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
        assert layouts(sample.ours(*fakes)) == real


@each_sample()
def test_results_are_contiguous_unless_every_input_is_channels_last(sample, device):
    for result in as_list(sample.ours(*sample.arguments(device=device))):
        keeps_order = sample.name.startswith("channels_last")
        assert (result.movedim(1, -1) if keeps_order else result).is_contiguous()
