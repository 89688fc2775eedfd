"""Random programs under our backend and under plain Inductor, which must not differ."""

import pytest
import torch
from support.compiling import calls_in, fresh_compiler
from support.devices import only
from support.random_programs import difference, write_program

_AT_ONCE = 15


def assert_none_differs(seeds, device):
    """Returns how many ran to their end."""
    finished = 0
    for program in map(write_program, seeds):
        found, has_finished = difference(program, device)
        assert found is None, f"seed {program.seed}, {program.dtype}: {found}\n{program.source}"
        finished += has_finished
    return finished


@only("cpu", "cuda")
@pytest.mark.parametrize("first", range(0, 60, _AT_ONCE))
def test_a_few_programs(first, device, rewritten):
    assert assert_none_differs(range(first, first + _AT_ONCE), device) > _AT_ONCE // 3
    assert {"matmul", "_graph_reduce", "scatter_sum"} & set(calls_in(rewritten))


@pytest.mark.large
@pytest.mark.parametrize("first", range(0, 3000, 100))
def test_many_programs(first, rewritten):
    assert_none_differs(range(first, first + 100), "cpu")


@pytest.mark.large
@only("cpu", "cuda")
@pytest.mark.parametrize("first", range(0, 150, 5))
@fresh_compiler()
def test_programs_with_generated_code(first, device):
    with torch._inductor.config.patch(compile_threads=1):
        assert_none_differs(range(first, first + 5), device)
