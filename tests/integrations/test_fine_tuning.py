"""peft on a quantized model, against a twin that holds independently decoded weights."""

import copy
import functools
import os
import pickle
import re
import sys
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import nvfp4_cutlass as nv
from tests.support.paths import ROOT
from tests.support.producers import TOKENS, Made, logits_of, relative_error

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from tests.support.expert_models import CASES, EXPERTS, SETTINGS, experts_of, made  # noqa: E402

STACKS = ["gate_up_proj", "up_proj", "down_proj"]
# Each is one way in which a model lays out its experts, or in which ours run.
LAYOUTS = [
    "one by one", "mixtral's w1", "shared and dense", "no gate", "gpt-oss", "llama 4",
    "another activation", "fp8",
]  # fmt: skip


def adapted(model, size=0.05, **settings):
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    return randomized(peft.get_peft_model(model, peft.LoraConfig(**settings)), size).eval()


def randomized(model, size=0.05):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape) * size)
    return model


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def shapes_of(model):
    return {name: parameter.shape for name, parameter in trained(model).items()}


def gradients_of(model):
    tokens = TOKENS.to(model.device)
    # The factor keeps fp16's gradients from underflowing, as a trainer's scaler does.
    loss = model(tokens, labels=tokens).loss * 64
    grads = torch.autograd.grad(loss, list(trained(model).values()))
    return {name: grad.float().cpu() for name, grad in zip(trained(model), grads, strict=True)}


def with_adapter(model, folder, **keywords):
    return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu", **keywords).eval()


@pytest.fixture
def pair(tmp_path):
    """A quantized mixture of experts on the CPU, and its twin."""
    source = made().split_experts().quantize(r"\.\w_proj")
    return source.loaded(tmp_path / "model"), source.model


@pytest.mark.parametrize("case", LAYOUTS)
def test_an_adapter_moves_whole_and_has_the_twin_s_gradients(device, tmp_path, case, monkeypatch):
    # On a GPU, fp16 could tip the router to other experts than the twin's, so all are chosen.
    for settings in SETTINGS.values() if device.type == "cuda" else ():
        monkeypatch.setitem(settings, "num_experts_per_tok", 4)
    source, bound = CASES[case][0](), 1e-4 if device.type == "cpu" else 0.03
    # peft adds the experts to "all-linear" only for the families of Mixtral and Qwen.
    stacks = {"target_parameters": STACKS} if case in ("no gate", "gpt-oss", "llama 4") else {}
    base = source.loaded(tmp_path / "model", device)
    plain, floats = logits_of(base), copy.deepcopy(source.model)
    if case == "llama 4":  # Its router is a Linear that returns two tensors.
        stacks["target_modules"] = ["q_proj"]
    ours, twin = adapted(base, **stacks), adapted(source.model, 0.1, **stacks)
    assert shapes_of(ours) == shapes_of(twin)
    assert sum(".experts." in name for name in trained(ours)) == 4

    twin.save_pretrained(tmp_path / "theirs")
    ours.load_adapter(tmp_path / "theirs", "default", is_trainable=True, torch_device="cpu")
    assert relative_error(logits_of(ours.eval()), logits_of(twin)) < bound
    assert relative_error(logits_of(ours), plain) > 0.1
    expected = gradients_of(twin)
    for name, grad in gradients_of(ours).items():
        assert relative_error(grad, expected[name]) < bound, name
    with ours.disable_adapter():
        assert torch.equal(logits_of(ours), plain)

    ours.save_pretrained(tmp_path / "ours")
    back = with_adapter(floats, tmp_path / "ours")
    assert relative_error(logits_of(back), logits_of(twin)) < (1e-6 if bound < 0.01 else bound)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r".*\.(gate|up|down)_proj"},
        {"target_modules": ["q_proj", "down_proj"], "use_rslora": True},
        {"target_modules": [], "target_parameters": ["layers.0.mlp.experts.gate_up_proj"]},
    ],
)
def test_any_way_of_naming_the_experts(pair, tmp_path, settings):
    base, twin = pair[0], adapted(pair[1], **settings)
    twin.save_pretrained(tmp_path)
    ours = with_adapter(copy.deepcopy(base), tmp_path)
    assert relative_error(logits_of(ours), logits_of(twin)) < 1e-5
    assert shapes_of(adapted(base, **settings)) == shapes_of(twin)
    assert any(".experts." in name for name in trained(twin))


def test_transformers_own_loading_of_an_adapter(pair, tmp_path):
    twin = adapted(pair[1])
    twin.save_pretrained(tmp_path / "model")
    ours = nv.from_pretrained(tmp_path / "model", device="cpu")
    assert relative_error(logits_of(ours), logits_of(twin)) < 1e-5


def one_by_one(folder, experts=4):
    """Writes an adapter as transformers 4 had them, with a Linear for each expert's projection."""
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["down_proj"]).save_pretrained(folder)
    tensors = {
        f"base_model.model.{EXPERTS}.{expert}.down_proj.lora_{part}.weight": torch.randn(shape) / 4
        for expert in range(experts)
        for part, shape in (("A", (2, 32)), ("B", (64, 2)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return list(tensors.values())


def test_an_adapter_with_a_linear_for_each_expert(pair, tmp_path):
    factors = one_by_one(tmp_path)
    for expert, weight in enumerate(pair[1].get_submodule(EXPERTS).down_proj):
        weight += factors[2 * expert + 1] @ factors[2 * expert]
    assert relative_error(logits_of(with_adapter(pair[0], tmp_path)), logits_of(pair[1])) < 1e-5


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_weights_that_the_config_has_no_place_for_are_refused(tmp_path, activation):
    source = made(hidden_act=activation).split_experts()
    base = source.loaded(tmp_path / "model")
    adapted(source.model).save_pretrained(tmp_path)
    config = peft.LoraConfig(r=3, target_modules=["q_proj"])
    with pytest.raises(RuntimeError, match=r"experts': the adapter's .*lora_A.* would be dropped"):
        with_adapter(base, tmp_path, config=config)


def test_an_adapter_on_a_linear_s_weight_is_not_dropped(pair, tmp_path):
    twin = adapted(pair[1], target_modules=["v_proj"], target_parameters=["q_proj.weight"])
    twin.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"q_proj': the adapter's .* would be dropped"):
        with_adapter(pair[0], tmp_path)


def test_several_adapters_switch_add_and_unload(pair):
    plain, results = logits_of(pair[0]), []
    for base in pair:
        torch.manual_seed(1)
        model = adapted(base)
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear"))
        randomized(model).eval()
        results.append([])
        for active in (["default"], ["other"], ["default", "other"]):
            model.base_model.set_adapter(active)
            results[-1].append(logits_of(model))
        model.delete_adapter("default")
        results[-1] += [logits_of(model), logits_of(model.unload())]
    assert all(relative_error(*both) < 1e-5 for both in zip(*results, strict=True))
    assert relative_error(*results[0][:2]) > 0.1 and torch.equal(results[0][-1], plain)


def test_a_model_that_was_quantized_in_memory():
    floats = made().model.bfloat16()
    base = nv.quantize_model(copy.deepcopy(floats))
    assert {parameter.dtype for parameter in base.parameters()} == {torch.bfloat16}
    ours = adapted(base)
    assert shapes_of(ours) == shapes_of(adapted(floats))
    assert all(grad.any() for grad in gradients_of(ours).values())


def test_the_stand_ins_are_not_saved_and_need_not_be_loaded(pair, tmp_path):
    model, logits = pair[0], logits_of(pair[0])
    state = {key: value for key, value in model.state_dict().items() if value.numel()}
    assert len(state) == len(model.state_dict()) - 2
    empty = copy.deepcopy(model)
    empty.model.layers.to("meta")
    empty.load_state_dict(state, assign=True)
    assert not any(parameter.is_meta for parameter in empty.parameters())
    assert torch.equal(logits_of(empty), logits)
    model.save_pretrained(tmp_path)
    assert not any("gate_up_proj" in key for key in load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_the_stand_ins_do_not_disturb_tools_that_use_the_state_dict(tmp_path, activation):
    source = made(hidden_act=activation).split_experts()
    model = source.loaded(tmp_path / "model")
    model.load_state_dict(model.state_dict(), assign=True)
    nv.save_pretrained(model, tmp_path / "export", for_servers=False)
    assert all(t.numel() for t in load_file(tmp_path / "export" / "model.safetensors").values())
    model.config.save_pretrained(tmp_path / "raw")
    save_file(model.state_dict(), tmp_path / "raw" / "model.safetensors")
    source.assert_same(nv.from_pretrained(tmp_path / "raw", device="cpu"))
    pytest.importorskip("accelerate").cpu_offload(model, "cpu", offload_buffers=True)
    assert relative_error(model(TOKENS).logits.detach(), logits_of(source.model)) < 1e-5


def test_an_unpickled_layer_gets_ready_for_peft(pair, monkeypatch):
    layer = experts_of(pair[0])[0]
    layer._parameters.clear()  # Earlier releases had none.
    monkeypatch.setattr("nvfp4_cutlass.nn.peft_hook.install", install := Mock())
    assert pickle.loads(pickle.dumps(layer)).stand_ins == ["gate_up_proj", "down_proj"]
    install.assert_called_once()  # A new process would lack the hook.


@pytest.mark.parametrize("name", ["q_proj", "experts", "mlp"])
def test_quantized_modules_cannot_be_trained_whole(pair, name):
    with pytest.raises(TypeError, match="modules_to_save cannot train this"):
        adapted(pair[0], target_modules=["v_proj"], modules_to_save=[name])


@pytest.mark.parametrize("kind", ["LoraConfig", "IA3Config"])
def test_peft_cannot_wrap_a_shard(pair, kind):
    pair[0].model.layers[0].self_attn.o_proj.is_shard = True
    settings = {"feedforward_modules": []} if kind == "IA3Config" else {}
    with pytest.raises(TypeError, match="peft cannot adapt a tensor-parallel shard"):
        peft.get_peft_model(pair[0], getattr(peft, kind)(target_modules=["o_proj"], **settings))


def test_an_old_peft_is_refused(pair, monkeypatch):
    monkeypatch.delattr(peft.tuners.lora.ParamWrapper, "get_delta_factors")
    with pytest.raises(ImportError, match=r"needs peft 0\.21"):
        adapted(pair[0])


# Merging


@pytest.mark.parametrize("case", ["one by one", "no gate", "gpt-oss", "llama 4", "fp8"])
def test_merging_into_experts(device, tmp_path, case, monkeypatch):
    monkeypatch.setattr("nvfp4_cutlass.models.merge_experts._PIECE_VALUES", 3 * 32 * 64)
    source = CASES[case][0]()
    base = source.loaded(tmp_path / "model", device)
    plain, kind = logits_of(base), type(experts_of(base)[0])
    ours = adapted(base, 1, target_modules=[], target_parameters=STACKS)
    ours.save_pretrained(tmp_path / "adapter")
    twin = with_adapter(source.model, tmp_path / "adapter").merge_and_unload()
    assert nv.merge_adapters(ours) is base and type(experts_of(base)[0]) is kind
    expected = logits_of(twin)
    assert (logits_of(base) - expected).norm() < 0.4 * (plain - expected).norm()
    base.save_pretrained(tmp_path / "merged")
    again = nv.from_pretrained(tmp_path / "merged", device=device)
    assert torch.equal(logits_of(again), logits_of(base))
    decoded = experts_of(nv.dequantize_model(base))[0]
    for name, wanted in experts_of(twin)[0].named_parameters():
        assert relative_error(getattr(decoded, name).detach().float().cpu(), wanted) < 0.13


def test_merging_keeps_unchanged_experts_and_what_servers_need(tmp_path):
    base = nv.quantize_model(made().model, activations="nvfp4")
    before = copy.deepcopy(experts_of(base)[0])
    model = adapted(base, 0.1)
    for name, parameter in trained(model).items():
        if ".experts." in name and "lora_B" in name:
            by_expert = parameter.data.view(len(parameter), -1, 4)
            by_expert[..., 1] = 0
            by_expert[: len(parameter) // 2, :, 2] *= 100  # The gate outgrows its global scale.
    after = experts_of(nv.merge_adapters(model, allow_loss=True))[0]
    assert after.activations == "nvfp4"
    for layer in base.modules():
        if isinstance(layer, nv.NVFP4Linear | nv.NVFP4Experts):
            layer.activations = "16bit"  # Servers would want calibrated scales.
    for side in ("gate", "up", "down"):
        old, new = (getattr(layer, side) for layer in (before, after))
        assert torch.equal(new[1].dequantize(), old[1].dequantize())
        assert new.global_scale[2] > old.global_scale[2]
    assert torch.equal(after.gate.global_scale, after.up.global_scale)
    nv.save_pretrained(base, tmp_path)
    again = nv.from_pretrained(tmp_path, device="cpu")
    torch.testing.assert_close(experts_of(again)[0].gate.dequantize(), after.gate.dequantize())


def test_a_lossy_merge_into_experts_changes_nothing(pair):
    model = adapted(pair[0], 1e-3, target_modules=[], target_parameters=STACKS)
    logits, modules = logits_of(model), list(model.modules())
    with pytest.raises(ValueError, match="the outputs would be off by"):
        nv.merge_adapters(model)
    with pytest.raises(TypeError, match=r"quantized experts\. Use nvfp4_cutlass\.merge_adapters"):
        model.merge_and_unload()
    assert list(model.modules()) == modules and torch.equal(logits_of(model), logits)
    assert relative_error(logits_of(nv.dequantize_model(model)), logits) < 1e-5
    assert relative_error(logits_of(model.merge_and_unload()), logits) < 1e-5


def test_quantized_inputs_do_not_count_as_a_merge_s_loss():
    messages = []
    for activations in ("16bit", "nvfp4"):
        torch.manual_seed(0)
        model = adapted(nv.quantize_model(made().model, activations=activations), 1e-3)
        with pytest.raises(ValueError, match="the outputs would be off by") as refusal:
            nv.merge_adapters(model)
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


# The usual QLoRA script


def qlora_script(base, folder, steps, is_reentrant=False, resumes=False, **precision):
    """Returns the trained model and the loss of each step."""
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(base)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, learning_rate=0.01, per_device_train_batch_size=2,
        lr_scheduler_type="constant", gradient_checkpointing=True, logging_steps=1, save_steps=2,
        gradient_checkpointing_kwargs={"use_reentrant": is_reentrant}, report_to=[],
        use_cpu=base.device.type == "cpu", disable_tqdm=True, **precision,
    )  # fmt: skip
    samples = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=resumes)
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.fixture
def new_trainer(monkeypatch):
    """accelerate keeps one device and precision for the whole process."""
    state = pytest.importorskip("accelerate.state")
    count = int(torch.cuda.is_available())  # That call may itself ask for the count.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    state.AcceleratorState._reset_state(reset_partial_state=True)
    with patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


def test_preparing_keeps_16_bits_and_turns_checkpointing_on(tmp_path):
    folder = Made("llama").quantize("_proj").write(tmp_path)
    model = nv.from_pretrained(folder, device="cpu", dtype=torch.bfloat16)
    peft.prepare_model_for_kbit_training(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(True))
    gradients_of(adapted(copy.deepcopy(model)).train())
    assert len(calls) == 2  # The backward pass ran the layer again.
    floats = peft.prepare_model_for_kbit_training(nv.dequantize_model(model))
    assert {parameter.dtype for parameter in floats.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("has_experts", "precision"), [(False, {}), (True, {}), (True, {"bf16": True})]
)
def test_the_usual_qlora_script(device, new_trainer, tmp_path, has_experts, precision):
    # With every expert chosen, bf16's rounding cannot change the routing.
    source = made(num_experts_per_tok=4).split_experts() if has_experts else Made("llama")
    folder = source.quantize(r"(attn|mlp)\.\w+_proj").write(tmp_path / "model")
    base = nv.from_pretrained(folder, device=device, dtype=torch.bfloat16)
    model, losses = qlora_script(base, tmp_path / "run", 6, not has_experts, **precision)
    expected = source.model(TOKENS, labels=TOKENS).loss
    assert losses[0] == pytest.approx(float(expected), rel=0.02) and losses[-1] < losses[0] / 2
    assert all(parameter.any() for parameter in trained(model).values())

    twin = with_adapter(source.model, tmp_path / "run" / "checkpoint-6")
    prompt = TOKENS[:, :4].to(device)
    tokens = model.eval().generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)
    scores = logits_of(twin, tokens.cpu())[0, 3:-1]
    chosen = scores.gather(1, tokens[0, 4:, None].cpu())
    assert len(chosen) == 4 and (chosen > scores.amax(1, keepdim=True) - 0.15).all()


def test_training_follows_the_twin_s_and_resumes(new_trainer, pair, tmp_path):
    fresh = copy.deepcopy(pair[0])
    qlora_script(pair[0], tmp_path / "ours", 2)
    _, losses = qlora_script(fresh, tmp_path / "ours", 4, resumes=True)
    _, expected = qlora_script(pair[1], tmp_path / "twin", 4)
    assert len(losses) == 4 and losses == pytest.approx(expected, rel=1e-3)


def test_the_manual_s_script(new_trainer, tmp_path, monkeypatch):
    if not torch.cuda.is_available():  # Trainer takes bf16 on a CPU only when it is told to.
        on_cpu = functools.partial(transformers.TrainingArguments, use_cpu=True)
        monkeypatch.setattr(sys.modules["transformers"], "TrainingArguments", on_cpu)
    source, samples = made().split_experts(), [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    source.config["dtype"] = "bfloat16"
    names = {"path": source.write(tmp_path / "model"), "output": str(tmp_path / "adapter")}
    names |= {"steps": 1, "samples": samples, "prompt": TOKENS}
    exec(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/fine_tuning.md").read_text())[1], names
    )
    stored = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert len(stored) == 14 and all(tensor.any() for tensor in stored.values())
    assert names["tokens"].shape[1] > TOKENS.shape[1]
