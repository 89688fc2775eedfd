"""examples/gpt2.py, against its plain twin and against transformers."""

import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.processes import ROOT

gpt2 = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "gpt2.py")))

PUBLISHED = "distilbert/distilgpt2"
PROMPT = "The quick brown fox jumps over the"
TINY = gpt2.Config(vocabulary=101, positions=16, width=32, layers=2, heads=4)


def twins(device):
    ours, plain = gpt2.GPT2(TINY), gpt2.GPT2(TINY, plain=True)
    plain.load_state_dict(ours.state_dict())
    return ours.to(device), plain.to(device), torch.randint(TINY.vocabulary, (3, 7), device=device)


@only("cpu", "cuda")
def test_the_twins_agree_forward_and_backward(device):
    ours, plain, tokens = twins(device)
    outcomes = []
    for model in (ours, plain):
        logits, _ = model(tokens)
        outcomes.append([logits, *torch.autograd.grad(logits.square().mean(), model.parameters())])
    torch.testing.assert_close(*outcomes)
    assert torch.equal(gpt2.generate(ours, tokens, 8), gpt2.generate(plain, tokens, 8))


def test_only_our_twin_runs_our_kernels():
    ours, plain, tokens = twins("cpu")
    for model, wanted in ((ours, {"gather", "matmul", "split_equal", "concat"}), (plain, set())):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            gpt2.generate(model, tokens, 2)
        names = {event.name for event in profile.events()}
        assert {name for name in names if "gpuops" in name} == {f"gpuops::{op}" for op in wanted}
        assert ("aten::linear" in names) == (model is plain)


def test_the_cache_gives_the_logits_of_the_whole_text():
    model, _, tokens = twins("cpu")
    pieces, cache = [], None
    for part in tokens.split([3, 1, 3], 1):
        logits, cache = model(part, cache)
        pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces, 1), model(tokens)[0])
    with pytest.raises(ValueError, match="takes 16 tokens, not 17"):
        gpt2.generate(model, tokens, 11)


@only("cpu", "cuda")
@fresh_compiler()
def test_the_model_compiles_whole(device):
    model, _, tokens = twins(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(gpt2.generate(compiled, tokens, 8), gpt2.generate(model, tokens, 8))


def test_weights_load_from_a_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=9, n_embd=16, n_layer=2, n_head=2)
    theirs, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 9))
    theirs.save_pretrained(tmp_path)
    logits, _ = gpt2.load_pretrained(str(tmp_path))(tokens)
    torch.testing.assert_close(logits, theirs(tokens).logits)


@pytest.fixture(scope="module")
def published():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED)
        return tokenizer, transformers.GPT2LMHeadModel.from_pretrained(PUBLISHED)
    except OSError as error:
        pytest.skip(f"cannot download {PUBLISHED}: {str(error).splitlines()[0]}")


@only("cpu", "cuda")
@torch.no_grad()
def test_published_weights_give_the_logits_of_transformers(device, published):
    tokenizer, theirs = published
    tokens = torch.tensor([tokenizer.encode(PROMPT)])
    logits, _ = gpt2.load_pretrained(PUBLISHED).to(device)(tokens.to(device))
    expected = theirs(tokens).logits
    # Logits are sums of 768 large terms, so rounding is measured against the largest of them.
    rounding = 16 * torch.finfo(torch.float32).eps * expected.abs().max().item()
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=rounding)


def test_the_command_prints_the_greedy_text_of_transformers(published, monkeypatch, capsys):
    tokenizer, theirs = published
    expected = theirs.generate(
        **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=20, do_sample=False
    )
    monkeypatch.setattr(sys, "argv", ["gpt2.py", PROMPT, "--tokens", "20"])
    capsys.readouterr()
    gpt2.main()
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"
