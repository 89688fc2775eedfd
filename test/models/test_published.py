"""accelerate on published weights. These tests are skipped without a network."""

import copy

import pytest
import torch
from support.devices import only
from support.kernels import traced

import torch_gpuops as gpuops

transformers = pytest.importorskip("transformers")

TEXT = "The history of computing is longer than the history of computers, and includes"
GPT2, BERT = "distilbert/distilgpt2", "google-bert/bert-base-uncased"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"


def twins(name, device):
    kind = transformers.AutoModelForMaskedLM if name == BERT else transformers.AutoModelForCausalLM
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
        plain = kind.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")
    return gpuops.accelerate(copy.deepcopy(plain)), plain, tokens.input_ids.to(device)


@only("cpu", "cuda")
@pytest.mark.parametrize("name", [GPT2, BERT, LLAMA])
@torch.no_grad()
def test_logits_and_greedy_text(name, device):
    ours, plain, tokens = twins(name, device)
    (output, kernels), expected = traced(ours, tokens), plain(tokens).logits
    assert any("matmul" in each or each.startswith(("sm80", "sm90")) for each in kernels)
    # Two float32 runs differ by about as much as either does from float64.
    exact = copy.deepcopy(plain).double()(tokens).logits
    assert (output.logits - exact).norm() <= 2 * (expected - exact).norm()
    if name != BERT:
        texts = [
            each.generate(tokens, max_new_tokens=12, do_sample=False) for each in (ours, plain)
        ]
        assert torch.equal(*texts)


@only("cpu", "cuda")
@pytest.mark.parametrize(("name", "keep_logits"), [(GPT2, True), (LLAMA, False)])
def test_fine_tuning_follows_the_plain_loss_curve(name, keep_logits, device):
    *models, tokens = twins(name, device)
    gpuops.accelerate(models[0], keep_logits=keep_logits)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for _ in range(5):
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    (found, kernels), expected = traced(list, losses(models[0])), list(losses(models[1]))
    assert "cross_entropy" in kernels
    assert found[-1] < 0.8 * found[0]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
