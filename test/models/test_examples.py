"""The examples check themselves against plain PyTorch, and the manual's code runs as it stands."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def run(*arguments, folder=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _as_a_user_has_it(monkeypatch):
    import torch_gpuops

    monkeypatch.delenv("GPUOPS_MATMUL")
    monkeypatch.setenv("PYTHONPATH", str(Path(torch_gpuops.__file__).parents[1]), prepend=":")


def test_mixture_of_experts():
    assert run("examples/moe.py").count("differs from plain PyTorch") == 5


def test_invariant_layers():
    pytest.importorskip("transformers")
    assert "invariant: one token has 1 MLP results and 1 experts'" in run("examples/invariant.py")


def test_graph_network():
    first, second = re.search(r"two runs: (\w+) and (\w+)", run("examples/rgcn.py")).groups()
    assert first == second


def test_graph_attention():
    pytest.importorskip("torch_geometric")
    printed = run("examples/gat.py")
    assert re.search(r"two runs: (\w+) and \1\n", printed)
    assert "match PyG's GATConv" in printed


def test_mini_batches_train_to_the_same_loss():
    pytest.importorskip("torch_geometric")
    plain, ours = map(float, re.findall(r"loss (\S+),", run("examples/minibatch.py")))
    assert plain < 1 and ours == pytest.approx(plain, rel=0.01)


def test_recommender():
    printed = run("examples/recommender.py")
    first, _, last = map(float, re.findall(r"loss (\S+),", printed))
    assert last < first / 2 and "the same bits" in printed


def test_quantized():
    transformers = pytest.importorskip("transformers", "5.27")
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("cannot download the model")
    printed = run("examples/quantized.py", "--tokens", "128", "--formats", "fp8")
    plain, packed = map(float, re.findall(r"perplexity +(\S+),", printed))
    assert plain < 100 and packed == pytest.approx(plain, rel=0.1)


def test_byte_model(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # tools/demo.sh compiles it
    printed = run("examples/byte_model.py", "README.md", "--steps", "50")
    first, last = map(float, re.findall(r"step +\d+  loss (\S+)", printed))
    assert last < 0.7 * first


def test_benchmark():
    printed = run("tools/benchmark.py", "--device", "cpu", "--json", "split decode", "matmul 64")
    rows = json.loads(printed)["rows"]
    assert [row["name"] for row in rows] == ["split decode", "matmul 64"]
    assert rows[0]["kernels"] == ["copy_runs"]
    assert all(len(row["calls"]) > 1 for row in rows)


def test_the_benchmark_of_tables():
    arguments = "--device", "cpu", "--json", "--suite", "tables", "256x1 odd"
    (row,) = json.loads(run("tools/benchmark.py", *arguments))["rows"]
    assert {"table_bags", "table_sums"} <= set(row["kernels"]) and "dense" in row["calls"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    if any("torch_geometric" in block for block in blocks):
        pytest.importorskip("torch_geometric")
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run("page.py", folder=tmp_path)
