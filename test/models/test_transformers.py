"""experts_implementation="gpuops" and accelerate, against each model as it was."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from support.memory import saved_bytes
from support.switched import KINDS, make_experts, trained
from torch.torch_version import TorchVersion

import torch_gpuops as gpuops

transformers = pytest.importorskip("transformers")

import torch_gpuops.transformers  # noqa: E402

pytestmark = pytest.mark.usefixtures("small_calls_too")
SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
        **{"moe_intermediate_size": 16, "kv_lora_rank": 8, "q_lora_rank": 8},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}


def twins(kind, device, ours="gpuops", **options):
    if ours == "gpuops" and TorchVersion(transformers.__version__) < "5.7":
        pytest.skip("this transformers takes only its own experts_implementation")
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind], **options)
    ours, eager = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), experts_implementation=name, attn_implementation="eager"
        ).to(device)
        for name in (ours, "eager")
    )
    for name, parameter in eager.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def logits_and_gradients(model, tokens):
    output = model(tokens, labels=tokens)
    leaves = list(model.parameters())
    return output.logits, *torch.autograd.grad(output.loss, leaves, materialize_grads=True)


@only("cpu", "cuda")
@pytest.mark.parametrize(
    ("kind", "options", "is_fused"),
    [
        *((kind, {}, True) for kind in MODELS),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("mixtral", {"hidden_act": "gelu"}, False),
    ],
    ids=str,
)
def test_logits_gradients_and_generate(kind, options, is_fused, device):
    ours, eager = twins(kind, device, **options)
    tokens = torch.randint(2, 64, (3, 17), device=device)
    found, kernels = traced(logits_and_gradients, ours, tokens)
    assert "sort_counting" in kernels
    assert ("combine" in kernels) == is_fused
    torch.testing.assert_close(found, logits_and_gradients(eager, tokens), rtol=1e-4, atol=1e-4)
    texts = [
        each.eval().generate(tokens, max_new_tokens=6, do_sample=False) for each in (ours, eager)
    ]
    assert torch.equal(*texts)


def test_gpt_oss_keeps_its_clamp():
    ours, eager = (each.model.layers[0].mlp.experts for each in twins("gpt_oss", "cpu"))
    for experts in (ours, eager):
        torch.nn.init.constant_(experts.gate_up_proj_bias, 20)
    inputs = torch.zeros(3, 32), torch.tensor([[0, 1], [2, 3], [1, 3]]), torch.rand(3, 2)
    torch.testing.assert_close(ours(*inputs), eager(*inputs), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_an_expert_on_another_rank_adds_nothing(kind):
    experts = twins(kind, "cpu")[0].model.layers[0].mlp.experts
    x, ids, weights = torch.randn(1, 32), torch.tensor([[1, 4]]), torch.tensor([[0.5, torch.nan]])
    torch.testing.assert_close(experts(x, ids, weights), experts(x, ids[:, :1], weights[:, :1]))


@only("cpu", "cuda")
@pytest.mark.parametrize("kind", MODELS)
def test_accelerate_switches_the_experts_and_leaves_the_config(kind, device):
    ours, eager = twins(kind, device, "eager")
    config, tokens = ours.config.to_dict(), torch.randint(2, 64, (3, 17), device=device)
    gpuops.accelerate(ours)
    assert ours.config.to_dict() == config and ours.config._experts_implementation == "eager"
    pickled = pickle.dumps(ours)
    assert b"torch_gpuops._switch.transformers" in pickled and b"new_experts" in pickled
    expected = logits_and_gradients(eager, tokens)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickled)):
        found, kernels = traced(logits_and_gradients, model, tokens)
        assert "sort_counting" in kernels
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not traced(gpuops.restore(ours), tokens)[1]


@only("cpu", "cuda")
@fresh_compiler()
def test_the_backend_takes_the_default_experts_gather(device):
    if not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("this torch has no grouped product on the CPU")
    model = twins("qwen3_moe", device, "eager")[0].bfloat16()
    model.set_experts_implementation("grouped_mm")
    experts = model.model.layers[0].mlp.experts
    x, weights = (torch.rand(40, width).to(device, torch.bfloat16) for width in (32, 2))
    ids = torch.randint(8, (40, 2), device=device)

    @torch.no_grad()
    def step(module):
        return [module(x, ids, weights)]

    found, kernels = traced(step, torch.compile(experts, backend="gpuops", fullgraph=True))
    assert any("grouped" in name for name in kernels)
    for ours, plain in zip(found, step(experts), strict=True):
        assert (ours - plain).norm() < 0.02 * plain.norm()


def expert_twins(*arguments, device="cpu"):
    plain = make_experts(*arguments).to(device)
    return gpuops.accelerate(copy.deepcopy(plain)), plain


MIXTRAL = "mixtral", "MixtralExperts"


@pytest.mark.parametrize("name", ["eager", "grouped_mm", "batched_mm", "doubled"])
def test_a_later_implementation_wins_unless_it_is_transformers_own(name, monkeypatch):
    functions = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(functions._global_mapping, "doubled", lambda _, x, *rest: 2 * x)
    (ours, plain), inputs = expert_twins(*MIXTRAL), KINDS["mixtral"].inputs()
    ours.config._experts_implementation = name
    found, kernels = traced(ours, *inputs)
    assert ("combine" in kernels) == (name != "doubled")
    torch.testing.assert_close(found, 2 * inputs[0] if name == "doubled" else plain(*inputs))


@pytest.mark.parametrize("change", ["hook", "global hook", "forward", "class", "gate", "experts"])
@pytest.mark.parametrize("implementation", ["batched_mm", "gpuops"])
def test_a_changed_step_of_the_experts_runs(change, implementation, monkeypatch, request):
    ours, plain = expert_twins(*MIXTRAL, "batched_mm")
    ours.config._experts_implementation, inputs = implementation, KINDS["mixtral"].inputs()
    before, activation = plain(*inputs), type(plain.act_fn)

    def double(owner, name):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, functools.wraps(own)(lambda *a: 2 * own(*a)))

    def hook(module, _, result):
        return 2 * result if isinstance(module, activation) else None

    if change == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(hook).remove)
    elif change in ("class", "experts"):
        double(activation if change == "class" else type(plain), "forward")
    for layer in (ours, plain):
        if change == "hook":
            layer.act_fn.register_forward_hook(hook)
        elif change in ("forward", "gate"):
            double(*((layer.act_fn, "forward") if change == "forward" else (layer, "_apply_gate")))
    for layer in (plain, ours):
        torch.testing.assert_close(layer(*inputs), 2 * before)


@pytest.mark.parametrize(
    ("implementation", "place"),
    [
        ("eager", "torch.nn.functional.silu"),
        ("eager", "torch.nn.functional.linear"),
        ("batched_mm", "transformers.integrations.moe._batched_linear"),
    ],
)
def test_a_patched_function_of_the_experts_runs(implementation, place, monkeypatch):
    (ours, plain), inputs = expert_twins(*MIXTRAL, implementation), KINDS["mixtral"].inputs()
    before, (owner, _, name) = plain(*inputs), place.rpartition(".")
    if (own := getattr(sys.modules[owner], name, None)) is None:
        pytest.skip("this release has no such function")
    monkeypatch.setattr(place, lambda *a, **k: 2 * own(*a, **k))
    assert not torch.allclose(plain(*inputs), before)
    torch.testing.assert_close(ours(*inputs), plain(*inputs))


def test_a_gelu_that_holds_another_function():
    layers, inputs = expert_twins(*MIXTRAL), KINDS["mixtral"].inputs()
    for layer in layers:
        layer.act_fn = transformers.activations.GELUTanh()
    assert "combine" in traced(layers[0], *inputs)[1]
    for layer in layers:
        layer.act_fn.act = torch.tanh
    torch.testing.assert_close(*(layer(*inputs) for layer in layers))


def test_a_hook_keeps_the_experts_from_us_only_while_it_is_there():
    layer = make_experts(*MIXTRAL)
    with layer.act_fn.register_forward_hook(lambda *_: None):
        gpuops.accelerate(layer)
    assert "combine" in traced(layer, *KINDS["mixtral"].inputs())[1]


def test_experts_that_multiply_in_float32_are_left_alone(capsys):
    plain = make_experts("openai_privacy_filter", "OpenAIPrivacyFilterExperts").bfloat16()
    assert type(gpuops.accelerate(plain, verbose=True)).__module__.startswith("transformers")
    assert "left, because it multiplies in float32 on purpose" in capsys.readouterr().out


@only("cpu", "cuda")
@pytest.mark.parametrize(
    ("implementation", "tokens", "casts"),
    [
        ("eager", 1, False),
        ("grouped_mm", 1, False),
        ("grouped_mm", 200, False),
        ("eager", 200, True),
    ],
)
def test_autocast_casts_all_experts_only_where_transformers_would(
    implementation, tokens, casts, device
):
    ours, plain = expert_twins(*MIXTRAL, device=device)
    ours.config._experts_implementation = implementation
    inputs, weights = KINDS["mixtral"].inputs(device, tokens), list(ours.parameters())
    autocast = torch.autocast(device, torch.bfloat16)
    found, kernels = traced(trained, ours, inputs, autocast(ours))
    assert "combine" in kernels and found[0].dtype == torch.float32
    error = (found[0] - plain(*inputs)).norm() / found[0].norm()
    assert 1e-4 < error < 0.02 if casts else error < 1e-5
    if not casts:
        kept = [saved_bytes(each, *inputs, beside=weights) for each in (autocast(ours), ours)]
        assert kept[0] == kept[1]


def test_a_model_that_is_loaded_with_a_device_map(tmp_path):
    pytest.importorskip("accelerate")
    plain, tokens = twins("mixtral", "cpu", "eager")[1], torch.randint(2, 64, (3, 17))
    plain.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm"], "cpu")
    places |= {"model.rotary_emb": "cpu", "lm_head": "cpu", "model.layers.1": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert "MixtralExperts: 2 calls\n  2 on moe" in str(
        gpuops.explain(gpuops.accelerate(model), tokens)
    )
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
    assert not traced(gpuops.restore(model), tokens)[1]


def small_gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (2, 9))


def test_a_switched_model_saves_as_it_did(tmp_path):
    model, tokens = small_gpt2()
    gpuops.accelerate(model).save_pretrained(tmp_path)
    assert type(model.transformer.h[0].mlp.c_fc).__module__ == "torch_gpuops._switch.transformers"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(*(logits_and_gradients(each, tokens) for each in (model, loaded)))


@pytest.mark.parametrize("is_switched_first", [False, True])
def test_lora(is_switched_first):
    peft = pytest.importorskip("peft")
    plain, tokens = small_gpt2()
    ours = copy.deepcopy(plain)
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()

    def outcome(model):
        loss = model(tokens, labels=tokens).loss
        return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    ours = (
        adapted(gpuops.accelerate(ours)) if is_switched_first else gpuops.accelerate(adapted(ours))
    )
    plain = adapted(plain)
    found, kernels = traced(outcome, ours)
    assert kernels
    torch.testing.assert_close(found, outcome(plain))
    torch.testing.assert_close(ours.merge_and_unload()(tokens).logits, plain(tokens).logits)


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 0.5}),
        ("nemotron_h", "NemotronHExperts", {}),
        ("gpt_oss", "GptOssExperts", {"swiglu_limit": 0.5}),
    ],
)
def test_the_other_gates_run_on_moe(kind, name, options):
    module = pytest.importorskip(f"transformers.models.{kind}.modeling_{kind}")
    sizes = {"hidden_size": 8, "intermediate_size": 6, "moe_intermediate_size": 6}
    config = transformers.AutoConfig.for_model(kind, experts_implementation="eager")
    for key, value in (sizes | options | {"num_local_experts": 4, "n_routed_experts": 4}).items():
        setattr(config, key, value)
    if not hasattr(module, name):
        pytest.skip("this transformers has no such class")
    plain = getattr(module, name)(config).double()
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours = gpuops.accelerate(copy.deepcopy(plain))
    x = torch.randn(9, 8, dtype=torch.float64, requires_grad=True)
    routing = torch.rand(9, 4).topk(2).indices, torch.rand(9, 2, dtype=torch.float64)
    assert "1 on moe" in str(gpuops.explain(ours, x, *routing))
    results = [each(x, *routing) for each in (ours, plain)]
    torch.testing.assert_close(
        *(
            (y, torch.autograd.grad(y, (x, *each.parameters()), y.detach()))
            for y, each in zip(results, (ours, plain), strict=True)
        )
    )
