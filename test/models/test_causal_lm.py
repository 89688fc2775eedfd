"""The loss of transformers' language models after accelerate, against each model as it was."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from support.compiling import fresh_compiler
from support.devices import only
from torch.nn import functional

import torch_gpuops as gpuops
from torch_gpuops._core.operator import observed

transformers = pytest.importorskip("transformers")

WORDS = 61
SMALL = {
    **{"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
    **{"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
MODELS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "phi": {},  # whose head has a bias
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 2, "output_router_logits": True},
}
each_route = pytest.mark.parametrize("keep_logits", [True, False])
FUSED, STORED = "linear_cross_entropy", "_cross_entropy"


def twins(kind="llama", keep_logits=False, device="cpu"):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind])
    plain = transformers.AutoModelForCausalLM.from_config(config).to(device)
    return gpuops.accelerate(copy.deepcopy(plain), keep_logits=keep_logits), plain


def batch(device="cpu", rows=2):
    tokens = torch.randint(2, WORDS, (rows, 9), device=device)
    return {
        "input_ids": tokens,
        "labels": tokens.masked_fill(torch.rand(rows, 9, device=device) < 0.3, -100),
    }


def route_of(function):
    """Its result, and which of our losses ran."""
    names = []
    with observed(lambda name, call, *given: (names.append(name), call(*given))[1]):
        result = function()
    return result, next((name for name in names if "cross_entropy" in name), None)


def gradients(model, loss):
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.autograd.grad(loss, trained, materialize_grads=True)


def assert_alike(ours, plain, inputs, **tolerance):
    (found, route), expected = route_of(lambda: ours(**inputs)), plain(**inputs)
    torch.testing.assert_close(
        *(
            (each.loss, gradients(model, each.loss))
            for model, each in ((ours, found), (plain, expected))
        ),
        **tolerance,
    )
    assert type(found) is type(expected)
    assert set(found) in (set(expected), set(expected) - {"logits"})
    if found.logits is not None:
        assert type(found.logits) is torch.Tensor
        torch.testing.assert_close(found.logits, expected.logits, **tolerance)
    return route, found.logits is not None


@only("cpu", "cuda")
@each_route
@pytest.mark.parametrize("kind", MODELS)
def test_it_matches(kind, keep_logits, device):
    found = assert_alike(*twins(kind, keep_logits, device), batch(device))
    assert found == (STORED if keep_logits else FUSED, keep_logits)


@each_route
@pytest.mark.parametrize("count", [7, torch.tensor(7)])
def test_the_arguments_that_trainers_pass(count, keep_logits):
    inputs = batch()
    inputs |= {
        "num_items_in_batch": count,
        "ignore_index": 5,
        "shift_labels": inputs["input_ids"].flatten(),
    }
    assert assert_alike(*twins(keep_logits=keep_logits), inputs)[0] is not None


@each_route
def test_under_autocast(keep_logits):
    with torch.autocast("cpu"):
        assert assert_alike(*twins(keep_logits=keep_logits), batch(), rtol=0.02, atol=0.02)[0]


def test_logits_are_real_without_labels_and_leave_a_tuple():
    (ours, plain), inputs = twins(), batch()
    torch.testing.assert_close(ours(inputs["input_ids"]).logits, plain(inputs["input_ids"]).logits)
    texts = (
        each.generate(inputs["input_ids"], max_new_tokens=4, do_sample=False)
        for each in (ours, plain)
    )
    assert torch.equal(*texts)
    options = {"return_dict": False, "use_cache": False, "output_hidden_states": True}
    (loss, _, states), found = plain(**inputs, **options), ours(**inputs, **options)
    torch.testing.assert_close(found, (loss, states))
    names = list(inspect.signature(ours.forward).parameters)
    by_place = [inputs.get(name) for name in names[: names.index("labels") + 1]]
    assert route_of(lambda: ours(*by_place).logits) == (None, FUSED)


def hooked(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())


def wrapped(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


@pytest.mark.parametrize(
    ("change", "route"), [(hooked, STORED), (wrapped, STORED), (with_own_loss, None)]
)
def test_a_head_or_a_loss_that_was_changed_gets_real_logits(change, route):
    models = twins()
    for model in models:
        change(model)
    assert assert_alike(*models, batch()) == (route, False)


@each_route
@pytest.mark.parametrize("name", ["cross_entropy", "fixed_cross_entropy"])
def test_a_patched_loss_runs(name, keep_logits, monkeypatch):
    owner = functional if name == "cross_entropy" else transformers.loss.loss_utils
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **options: 2 * original(*given, **options))
    assert assert_alike(*twins(keep_logits=keep_logits), batch())[0] is None


@pytest.mark.parametrize(
    ("step", "route"),
    [
        (lambda z: (0.5 * z.float() / 3).tanh().mul(4).to(torch.float32) * z.shape[-1], FUSED),
        (lambda z: z.tanh().tanh(), STORED),
        (lambda z: z * -1, STORED),
        (lambda z: z + 1, STORED),
        (lambda z: 2 / z.exp(), STORED),
        (lambda z: torch.cat([z[..., :5] * z[..., 5:10], z[..., 5:]], -1), STORED),
        (lambda z: (z.mul_(2), z)[1], STORED),
        (lambda z: (torch.no_grad()(torch.argmax)(z), z * 2)[1], STORED),
    ],
)
def test_steps_between_the_head_and_the_loss(step, route):
    from torch_gpuops._switch.causal_lm import causal_lm_loss
    from torch_gpuops._switch.logits import Recipe, defer

    x, weight = torch.randn(2, 9, 4, requires_grad=True), torch.randn(WORDS, 4, requires_grad=True)
    labels, logits = (
        batch()["labels"],
        defer(Recipe(x, weight, None), x.dtype, lambda: x @ weight.T),
    )
    loss, found = route_of(lambda: causal_lm_loss(step(logits), labels, WORDS))
    expected = transformers.loss.loss_utils.ForCausalLMLoss(step(x @ weight.T), labels, WORDS)
    outcomes = ((each, torch.autograd.grad(each, (x, weight))) for each in (loss, expected))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert found == route


@each_route
def test_a_bad_label_is_pytorchs_error(keep_logits):
    (ours, _), inputs = twins(keep_logits=keep_logits), batch()
    with pytest.raises(IndexError, match=f"Target {WORDS} is out of bounds"):
        ours(inputs["input_ids"], labels=torch.full((2, 9), WORDS))
    assert type(ours(inputs["input_ids"]).logits) is torch.Tensor


@each_route
def test_copies_pickles_checkpoints_and_restore(keep_logits, tmp_path):
    (ours, plain), inputs = twins(keep_logits=keep_logits), batch()
    expected = STORED if keep_logits else FUSED, keep_logits
    for twin in (
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        gpuops.accelerate(ours, False, keep_logits),
    ):
        assert assert_alike(twin, plain, inputs) == expected
    ours.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "eager"
    ours.save_pretrained(tmp_path)
    assert assert_alike(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path), plain, inputs
    ) == (None, True)
    assert assert_alike(gpuops.accelerate(copy.deepcopy(ours)), plain, inputs) == (STORED, True)
    assert assert_alike(gpuops.restore(ours), plain, inputs) == (None, True)
    assert [*map(type, ours.modules())] == [*map(type, plain.modules())]


@each_route
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=" ".join)
def test_lora_with_checkpointing(targets, keep_logits):
    peft = pytest.importorskip("peft")
    models = []
    for model in twins(keep_logits=keep_logits):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable()
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False
        )
        models.append(peft.get_peft_model(model, config).train())
    is_fused = not keep_logits and len(targets) == 1
    assert assert_alike(*models, batch()) == (FUSED if is_fused else STORED, keep_logits)


@each_route
def test_trainer_accumulates_uneven_batches_as_one(keep_logits, tmp_path):
    pytest.importorskip("accelerate")
    inputs = batch(rows=12)
    samples = [{name: rows[i] for name, rows in inputs.items()} for i in range(12)]

    def curve(model, size):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        options |= {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.1, "optim": "sgd"}
        options |= {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=samples
        )
        trainer.train()
        losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
        return losses, trainer.evaluate(samples)["eval_loss"], list(model.parameters())

    ours, plain = twins(keep_logits=keep_logits)
    found, route = route_of(lambda: curve(ours, 1))
    torch.testing.assert_close(found, curve(plain, 4), rtol=1e-3, atol=1e-5)
    assert route == (STORED if keep_logits else FUSED)


@each_route
@fresh_compiler()
def test_compiled_layers_and_a_compiled_model(keep_logits):
    (ours, plain), inputs = twins(keep_logits=keep_logits), batch() | {"use_cache": False}
    whole = torch.compile(copy.deepcopy(ours), backend="aot_eager", fullgraph=True)
    assert assert_alike(whole, plain, inputs) == (None, keep_logits)
    ours.model.layers[0].compile(backend="aot_eager")
    assert assert_alike(ours, plain, inputs) == (STORED if keep_logits else FUSED, keep_logits)


@each_route
def test_a_batch_without_labels_moves_no_weight(keep_logits):
    (ours, _), inputs = twins(keep_logits=keep_logits), batch()
    loss = ours(
        inputs["input_ids"], labels=torch.full((2, 9), -100), num_items_in_batch=torch.tensor(0)
    ).loss
    assert not any(each.any() for each in gradients(ours, loss))


@each_route
def test_a_later_loss_type_wins(keep_logits):
    ours, plain = map(copy.deepcopy, twins(keep_logits=keep_logits))
    ours.loss_type = plain.loss_type = "ForMaskedLM"
    assert assert_alike(ours, plain, batch()) == (None, keep_logits)


@pytest.mark.parametrize("is_seen", [True, False])
def test_the_caller_may_write_to_the_logits_before_backward(is_seen):
    inputs, found = batch(), []
    for model in twins(keep_logits=True):
        output = model(**inputs)
        (output.logits if is_seen else output.logits.data).div_(0.5)
        found.append(gradients(model, output.loss))
    torch.testing.assert_close(*found)


@torch.no_grad()
def test_logits_that_are_made_late_come_from_an_offloaded_head():
    accelerate = pytest.importorskip("accelerate")
    (ours, plain), inputs = twins("cohere"), batch()
    ours.logit_scale = plain.logit_scale = -1.0  # which the loss cannot follow
    accelerate.cpu_offload(ours, "cpu")
    loss, route = route_of(lambda: ours(**inputs).loss)
    torch.testing.assert_close(loss, plain(**inputs).loss)
    assert route == STORED
    assert "since more than our loss reads them" in str(gpuops.explain(ours, **inputs))


def test_a_deleted_model_is_freed_at_once():
    ours, _ = twins()
    weight = weakref.ref(ours.lm_head.weight)
    del ours
    assert weight() is None


def test_it_warns_where_the_logits_must_stay():
    _, plain = twins()
    plain.forward = torch.autocast("cpu")(plain.forward)
    config = transformers.BartConfig(vocab_size=9, d_model=16, encoder_layers=1, decoder_layers=1)
    for model in (plain, transformers.BartForConditionalGeneration(config), torch.nn.Linear(2, 2)):
        with pytest.warns(UserWarning, match="keep_logits=False has no effect"):
            gpuops.accelerate(model, keep_logits=False)


def test_explain_names_the_route():
    ours, _ = twins()
    assert "LlamaForCausalLM: 1 call\n  1 on linear_cross_entropy" in str(
        gpuops.explain(ours, **batch())
    )
    assert "1 left its product to the loss" in str(gpuops.explain(ours, **batch()))
    hooked(ours)
    assert "its logits are made, since its head has a hook" in str(gpuops.explain(ours, **batch()))
