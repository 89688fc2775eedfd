"""DTensor, DDP and FSDP2, in two real processes that talk through gloo over loopback."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import run_python

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    pytest.skip("needs a torch with gloo", allow_module_level=True)

from support.ranks import CHECKS, RANKS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One pair of processes runs every check, since starting them takes seconds."""
    folder = tmp_path_factory.mktemp("ranks")

    def outcomes_of(rank):
        settings = {"GLOO_SOCKET_IFNAME": "lo", "GPUOPS_MATMUL": "native"}
        run_python("-m", "support.ranks", rank, folder, CUDA_VISIBLE_DEVICES="", **settings)
        return json.loads((folder / f"{rank}.json").read_text())

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(outcomes_of, range(RANKS)))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, outcomes):
    for of_rank in outcomes:
        assert of_rank[check] == "passed", of_rank[check]
