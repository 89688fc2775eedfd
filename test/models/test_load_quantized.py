"""load_quantized. No published checkpoint is used: the formats' own libraries write small ones."""

import copy
import json

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from support.kernels import traced
from support.random_quantized import FORMATS
from support.tensors import assert_same_bits

import torch_gpuops as gpuops

transformers = pytest.importorskip("transformers", "5.27")

from safetensors.torch import load_file, save_file  # noqa: E402

from torch_gpuops.transformers import load_quantized  # noqa: E402

SMALL = {
    **{"vocab_size": 50, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2},
    **{"initializer_range": 0.05, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
MODELS = {
    "llama": {"intermediate_size": 384, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
TOKENS = torch.arange(2, 20).view(2, 9)
Auto = transformers.AutoModelForCausalLM


def saved_plain(kind, folder, **options):
    model = Auto.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL | MODELS[kind] | options)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder / "plain")
    return model.eval(), folder / "plain"


def expand_into(plain, packed):
    """Gives the plain model the weights that the packed one stands for. Returns their names."""
    names = []
    for path, module in packed.named_modules():
        for name in getattr(module, "_prefixes", ()):
            owner, weight = plain.get_submodule(path), module._held(name).dequantize(torch.float32)
            weight = weight.mT if getattr(owner, "is_transposed", False) else weight
            assert (weight - getattr(owner, name)).norm() < 0.13 * weight.norm()
            getattr(owner, name).data = weight.contiguous()
            names.append(f"{path}.{name}")
    return names


def assert_same_logits(ours, theirs, tolerance=1e-4):
    with torch.no_grad():
        found, expected = (
            each(TOKENS.to(each.device)).logits.float().cpu() for each in (ours, theirs)
        )
    assert (found - expected).norm() <= tolerance * expected.norm()


@only("cpu", "cuda")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_plain_checkpoint_is_quantised_as_it_loads(kind, format, device, tmp_path):
    plain, folder = saved_plain(kind, tmp_path)
    ours = load_quantized(folder, format, device_map=device)
    names = expand_into(plain.to(device), ours)
    count = 2 if (kind, format) == ("gpt_oss", "mxfp4") else 7 if kind == "llama" else 6
    assert len(names) == 2 * count and not any("head" in name for name in names)
    assert_same_logits(ours, plain)
    texts = (
        each.generate(TOKENS.to(device), max_new_tokens=3, do_sample=False)
        for each in (ours, plain)
    )
    assert torch.equal(*texts)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", MODELS)
def test_what_we_save_opens_here_and_in_its_own_library(kind, format, tmp_path, monkeypatch):
    ours = load_quantized(saved_plain(kind, tmp_path)[1], format)
    if kind == "gpt_oss" and format != "mxfp4":
        with pytest.raises(ValueError, match="cannot be saved"):
            ours.save_pretrained(tmp_path / "first")
        return
    ours.save_pretrained(tmp_path / "first")
    again = load_quantized(tmp_path / "first")
    assert_same_logits(again, ours, 0)
    again.save_pretrained(tmp_path / "second")
    first, second = (
        load_file(tmp_path / name / "model.safetensors") for name in ("first", "second")
    )
    assert list(first) == list(second)
    assert_same_bits(list(first.values()), list(second.values()))
    if ours.config.quantization_config["quant_method"] == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    # Those libraries expand to bfloat16 where they see no GPU, and else download kernels.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
    assert_same_logits(ours, Auto.from_pretrained(tmp_path / "first", dtype=torch.bfloat16), 0.1)


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_it_opens_what_compressed_tensors_wrote(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    model, _ = saved_plain("llama", tmp_path)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = module.weight_scale.shape
            sizes = (
                module.weight.detach()
                .abs()
                .view(rows, -1, columns, module.in_features // columns)
                .amax((1, 3))
            )
            module.weight_scale.data = calculate_qparams(-sizes, sizes, scheme.weights)[0]
    weights = {
        name: module.weight.detach().clone()
        for name, module in model.named_modules()
        if hasattr(module, "weight_scale")
    }
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")
    compressor.decompress_model(model)

    ours = load_quantized(tmp_path / "theirs")
    assert len(weights) == 14
    for name, original in weights.items():
        found = ours.get_submodule(name).weight.dequantize(torch.float32)
        assert_same_bits(found, model.get_submodule(name).weight)
        assert (found - original).norm() < 0.13 * original.norm()


def edited(folder, edit):
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    edit(tensors, config.get("quantization_config"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


Q, EXPERT = "model.layers.1.self_attn.q_proj.weight", "model.layers.0.mlp.experts.1.up_proj.weight"


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("format", "edit", "message"),
    [
        ("fp8", lambda t, _: t.pop(Q + "_scale_inv"), f"lacks {Q}_scale_inv"),
        ("fp8", lambda t, _: t.pop("model.norm.weight"), "lacks model.norm.weight"),
        ("fp8", lambda t, _: t.pop(EXPERT + "_scale_inv"), "gate_up_proj_scale_inv"),
        ("fp8", lambda t, _: t.update({Q: t[Q].float()}), f"unknown tensor: {Q}_scale_inv"),
        (
            "fp8",
            lambda t, _: t.update({Q + "_scale_inv": torch.ones(128, 1)}),
            f"wrong shape for {Q}",
        ),
        (
            "fp8",
            lambda t, _: t.update({EXPERT + "_zero_point": torch.ones(1)}),
            "unknown tensor: .*zero_point",
        ),
        ("fp8", lambda _, c: c.update(weight_block_size=[64, 64]), "weight_block_size"),
        ("fp8", lambda _, c: c.update(activation_scheme="static"), "activation_scheme"),
        ("fp8", lambda _, c: c.update(quant_method="awq"), "quant_method .* but is 'awq'"),
        (
            "int4",
            lambda t, _: t.update({Q + "_g_idx": torch.ones(128)}),
            f"unknown tensor: {Q}_g_idx",
        ),
        ("int4", lambda _, c: weights_of(c).update(symmetric=False), "symmetric must be True"),
        ("int4", lambda _, c: weights_of(c).update(num_bits=8), "num_bits must be 4"),
        ("int4", lambda _, c: weights_of(c).update(group_size=64), "wrong shape for .*_scale"),
        ("int4", lambda _, c: c.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
    ],
)
def test_a_checkpoint_that_we_could_misread_is_refused(format, edit, message, tmp_path):
    load_quantized(saved_plain("qwen3_moe", tmp_path)[1], format).save_pretrained(tmp_path / "ours")
    edited(tmp_path / "ours", edit)
    with pytest.raises((ValueError, RuntimeError), match=f"{message}|conversion"):
        load_quantized(tmp_path / "ours")


def test_one_layers_experts_may_be_plain(tmp_path):
    _, folder = saved_plain("mixtral", tmp_path)
    load_quantized(folder, "fp8").save_pretrained(tmp_path / "ours")

    def edit(tensors, _):
        for key in [key for key in tensors if ".1.block_sparse_moe.experts" in key]:
            del tensors[key]
        plain = load_file(folder / "model.safetensors")
        tensors |= {
            key: each for key, each in plain.items() if ".1.block_sparse_moe.experts" in key
        }

    edited(tmp_path / "ours", edit)
    layers = load_quantized(tmp_path / "ours").model.layers
    assert [type(each.mlp.experts).__name__ for each in layers] == [
        "QuantizedMixtralExperts",
        "MixtralExperts",
    ]


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_model_that_reads_its_layers_weights(format, tmp_path):
    config = transformers.MambaConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=1, time_step_rank=32
    )
    plain = Auto.from_config(config).eval()
    plain.save_pretrained(tmp_path)
    ours = load_quantized(tmp_path, format)
    assert len(expand_into(plain, ours)) == 4
    assert_same_logits(ours, plain)


def test_experts_without_a_published_layout_are_not_saved(tmp_path):
    config = transformers.AutoConfig.for_model("granitemoe", **SMALL, num_local_experts=3)
    Auto.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be saved"):
        load_quantized(tmp_path, "int4").save_pretrained(tmp_path / "ours")


def test_a_router_that_is_a_linear_layer_is_saved_as_plain(tmp_path):
    config = transformers.AutoConfig.for_model("phimoe", **SMALL, num_local_experts=3)
    Auto.from_config(config).save_pretrained(tmp_path)
    ignored = load_quantized(tmp_path, "int4").config.quantization_config["ignore"]
    assert [path.rpartition(".")[2] for path in ignored] == ["lm_head", "router", "router"]


def test_options_and_layers_that_do_not_fit(tmp_path):
    plain, folder = saved_plain("qwen3_moe", tmp_path, moe_intermediate_size=48)
    with pytest.raises(ValueError, match="needs a format"):
        load_quantized(folder)
    for format, group in (("int4", 64), ("fp8", None)):
        ours = load_quantized(folder, format, group, use_cache=False, attn_implementation="eager")
        assert not ours.config.use_cache and ours.config._attn_implementation == "eager"
        assert len(expand_into(copy.deepcopy(plain), ours)) == 8
        ours.save_pretrained(tmp_path / format)
        assert_same_logits(load_quantized(tmp_path / format), ours, 1e-5)
    with pytest.raises(ValueError, match="already int4"):
        load_quantized(tmp_path / "int4", "fp8")


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen3_moe", "int4"), ("mixtral", "fp8"), ("gpt_oss", "mxfp4")]
)
def test_lora_gets_the_expanded_models_gradients(kind, format, tmp_path):
    peft = pytest.importorskip("peft")
    plain, folder = saved_plain(kind, tmp_path)
    ours = load_quantized(folder, format)
    expand_into(plain, ours)
    found = []
    for model in (gpuops.accelerate(ours, keep_logits=False), plain):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
        options = {
            "max_steps": 2,
            "learning_rate": 0.1,
            "optim": "sgd",
            "save_strategy": "no",
            "use_cpu": True,
        }
        arguments = transformers.TrainingArguments(
            tmp_path, report_to=[], gradient_checkpointing=True, **options
        )
        transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]
        ).train()
        found.append(peft.get_peft_model_state_dict(model))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "format"), [("llama", "fp8"), ("qwen3_moe", "int4"), ("gpt_oss", "mxfp4")]
)
@fresh_compiler()
def test_copies_casts_state_and_a_compiled_static_cache(kind, format, tmp_path):
    ours = load_quantized(saved_plain(kind, tmp_path)[1], format)
    torch.save(copy.deepcopy(ours), tmp_path / "whole.pt")
    twin = torch.load(tmp_path / "whole.pt", weights_only=False).half()
    packed = [key for key in ours.state_dict() if "scale" in key]
    assert_same_bits(*([model.state_dict()[key] for key in packed] for model in (twin, ours)))
    assert_same_logits(twin, ours, 0.05)
    twin.float().load_state_dict(ours.state_dict())
    assert_same_logits(twin, ours, 1e-3)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    expected = ours.generate(TOKENS, **options)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    found, kernels = traced(ours.generate, TOKENS, **options)
    assert torch.equal(found, expected) and "packed_dots" in kernels
