"""quantize_model, dequantize_model and merge_adapters."""

import copy
import warnings

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.checkpoint.fused import fused_sets
from tests.support.expert_models import EXPERTS, SETTINGS, experts_of, made
from tests.support.producers import SIZES, TOKENS, Made, logits_of, relative_error

transformers = pytest.importorskip("transformers")

BATCHES = torch.randint(3, 64, (4, 8, 32), generator=torch.Generator().manual_seed(0))


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, nv.NVFP4Linear)]


def built(class_name, **settings):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**settings)).eval()


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))


def test_the_sets_that_servers_fuse():
    sets = [
        ["0.attn.q_proj", "0.attn.k_proj", "0.attn.v_proj", "0.attn.g_proj"],
        ["0.attn.o_proj"],
        ["1.attn.q_a_proj", "1.attn.kv_a_proj_with_mqa"],
        ["1.attn.q_b_proj"],
        ["gate_proj", "up_proj"],
        ["experts.0.w1", "experts.0.w3"],
        ["experts.0.w2"],
        ["experts.1.w1"],
    ]
    names = [name for each in sets for name in each]
    assert fused_sets(names) == sets
    assert fused_sets(names, ["llama"])[:2] == [sets[0][:3], ["0.attn.g_proj"]]


@pytest.mark.parametrize("method", ["max", "search"])
def test_fused_layers_share_their_scales(device, method):
    model = Made("llama").model.to(device, torch.bfloat16)
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    attention.k_proj.weight *= 8
    alone, inputs = nv.quantize(attention.o_proj.weight), []
    hook = mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0].abs().max()))
    nv.quantize_model(model, method=method, calibration=BATCHES, activations="nvfp4")
    hook.remove()
    for first, *others in (
        (attention.q_proj, attention.k_proj, attention.v_proj),
        (mlp.gate_proj, mlp.up_proj),
    ):
        for other in others:
            assert other.weight_global_scale == first.weight_global_scale
            assert other.input_scale == first.input_scale
    assert float(mlp.up_proj.input_scale) == pytest.approx(float(max(inputs)) / 2688)
    assert torch.equal(attention.o_proj.weight_data, alone.data) == (method == "max")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_each_method_beats_the_last(device, model_type):
    source = Made(model_type, **SETTINGS.get(model_type, {})).model
    # As in a trained model, the channels are correlated.
    source.model.embed_tokens.weight.copy_(torch.randn(64, 6) @ torch.randn(6, 64))
    source.to(device, torch.float16)
    unseen, errors = torch.randint(3, 64, (16, 32)), []
    for keywords in ({"method": "max"}, {}, {"calibration": BATCHES}):
        model = nv.quantize_model(copy.deepcopy(source), **keywords)
        errors.append(relative_error(logits_of(model, unseen), logits_of(source, unseen)))
    assert errors[2] < 0.8 * errors[1] < 0.8 * errors[0]


def test_calibration_skips_padding_and_leaves_no_trace():
    source = Made("llama").model.train()
    source.model.norm.eval()
    mask = (torch.arange(32) < 16).long().expand(8, -1)
    padded, cut = (
        nv.quantize_model(copy.deepcopy(source), calibration=iter([batch]))
        for batch in ({"input_ids": BATCHES[0], "attention_mask": mask}, BATCHES[0, :, :16])
    )
    torch.testing.assert_close(padded.state_dict(), cut.state_dict(), rtol=1e-5, atol=0)
    assert [name for name, m in cut.named_modules() if not m.training] == ["model.norm"]


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ([], ValueError, "holds no batch"),
        ("some text", TypeError, "iterable of batches"),
        (["some text"], TypeError, "tensor of ids or a dict"),
        ([torch.full((2, 32), torch.inf)], ValueError, "NaN or infinity as the input of 0; 1"),
        ([torch.randn(64, 32), torch.randn(63, 32)], ValueError, "too few tokens: it gives 127"),
        ([torch.ones(2, 16)], RuntimeError, "shapes"),
    ],
)
def test_bad_calibration_changes_nothing(calibration, error, message):
    model = two_layers()
    with pytest.raises(error, match=message):
        nv.quantize_model(model, calibration=calibration)
    assert not quantized_names(model) and model.training
    assert quantized_names(nv.quantize_model(model)) == ["0", "1"]


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([torch.tensor([5])], "too few tokens: it gives 1, and at least 128"),
        ([{"input_ids": BATCHES[0], "attention_mask": torch.eye(8, 32)}], "it gives 8,"),
        ([torch.tensor([5, 6, 7] * 50)], "repeats itself: it has 3 different"),
        ([torch.arange(3, 13)] * 13, "repeats itself: it has 8 different"),
        (BATCHES[0, :4].flatten(), "repeats itself: it has 0"),  # Each id is taken for a batch.
    ],
)
def test_too_little_calibration_changes_nothing(calibration, message):
    model = Made("llama").model
    with pytest.raises(ValueError, match=message):
        nv.quantize_model(model, activations="nvfp4", calibration=calibration)
    assert not quantized_names(model)


def test_128_tokens_of_a_small_alphabet_are_enough():
    model = nv.quantize_model(Made("llama").model, calibration=[torch.randint(3, 7, (128,))])
    assert model.model.layers[0].mlp.up_proj.input_scale > 0


def test_layers_that_calibration_hardly_reaches_keep_16_bit_activations():
    model = built("BertModel", **BERT)
    model.spare = torch.nn.Linear(32, 32)
    # The pooler sees only the first token of each sequence.
    with pytest.warns(UserWarning, match=r"128 tokens of calibration reached pooler.dense; spare:"):
        nv.quantize_model(model, ignore=[], activations="nvfp4", calibration=[BATCHES[0, :, :16]])
    for layer in (model.pooler.dense, model.spare):
        assert (layer.activations, layer.input_scale) == ("16bit", None)
    assert model.encoder.layer[0].output.dense.activations == "nvfp4"


@pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize("activation", ["silu", "mish"])  # No fused kernel has the second.
def test_a_calibrated_state_dict_loads_into_an_uncalibrated_model(activation):
    floats = made(hidden_act=activation).model
    source = nv.quantize_model(copy.deepcopy(floats), activations="nvfp4", calibration=BATCHES[:1])
    model = nv.quantize_model(floats, activations="nvfp4")
    model.load_state_dict(source.state_dict())
    torch.testing.assert_close(dict(model.state_dict()), dict(source.state_dict()), rtol=0, atol=0)
    assert torch.equal(logits_of(model), logits_of(source))


@pytest.mark.parametrize("model_type", SETTINGS)
def test_experts_to_4_bits_and_back(device, model_type):
    source = made(model_type).model
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model = copy.deepcopy(source).to(device, dtype)
    nv.quantize_model(model, method="search", calibration=BATCHES[:1])
    (experts,) = experts_of(model)
    assert type(experts) is nv.NVFP4Experts
    assert model.num_parameters() == source.num_parameters()
    logits = logits_of(model)
    assert nv.dequantize_model(model) is model
    assert [type(m) for m in model.modules()] == [type(m) for m in source.modules()]
    assert not hasattr(model.config, "quantization_config")
    assert relative_error(logits_of(model), logits) < (1e-5 if device.type == "cpu" else 0.01)
    for name, parameter in model.cpu().named_parameters():
        assert (parameter - source.get_parameter(name)).norm() <= 0.15 * parameter.norm()


@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
def test_an_expert_s_gate_and_up_are_quantized_as_one(layer_device):
    model = made("gpt_oss").model.to(layer_device, torch.bfloat16)  # transposed and interleaved
    floats = model.get_submodule(EXPERTS)
    gate_up, down = (
        nv.stack([nv.quantize(each.T.contiguous()) for each in weight]).dequantize()
        for weight in (floats.gate_up_proj, floats.down_proj)
    )
    experts = nv.quantize_model(model, method="max").get_submodule(EXPERTS)
    assert torch.equal(experts.gate.dequantize(), gate_up[:, 0::2])
    assert torch.equal(experts.up.dequantize(), gate_up[:, 1::2])
    assert torch.equal(experts.down.dequantize(), down)


@pytest.mark.parametrize("case", ["experts", "fp8 experts", "embedding"])
def test_a_loaded_model_back_in_floats(tmp_path, case):
    source = {
        "experts": lambda: made("mixtral").split_experts(naming="{expert}.w{number}"),
        "fp8 experts": lambda: made().split_experts("fp8-blocks").quantize("q_proj"),
        "embedding": lambda: Made("gemma").quantize("embed_tokens").quantize("up_proj", "fp8"),
    }[case]()
    model = nv.dequantize_model(source.loaded(tmp_path / "first"))
    source.assert_same(model)
    model.save_pretrained(tmp_path / "floats")
    source.assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats"))


def test_dequantizing_folds_a_pre_quant_scale():
    weight, x = nv.quantize(torch.randn(8, 32)), torch.randn(3, 32)
    layer = nv.NVFP4Linear(weight, torch.randn(8), pre_quant_scale=torch.rand(32))
    torch.testing.assert_close(nv.dequantize_model(torch.nn.Sequential(layer))(x), layer(x))
    with pytest.raises(ValueError, match="no quantized layer"):
        nv.dequantize_model(two_layers())


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda layer: layer.register_forward_hook(lambda *_: None),
        lambda layer: layer.register_full_backward_hook(lambda *_: None),
        lambda layer: setattr(layer, "forward", torch.relu),
        torch.nn.utils.weight_norm,
        torch.nn.utils.parametrizations.weight_norm,
    ],
)
def test_what_would_be_lost_is_refused(spoil):
    model = two_layers()
    spoil(model[1])
    with pytest.raises(ValueError, match=r"layer '1': .*would be lost"):
        nv.quantize_model(model)
    assert not quantized_names(model)


def test_a_model_that_accelerate_manages():
    accelerate = pytest.importorskip("accelerate")
    model, x = two_layers(), torch.randn(2, 32)
    expected = model(x)
    accelerate.cpu_offload(model, torch.device("cpu"))
    with pytest.raises(ValueError, match="layer '0'; '1': accelerate has offloaded"):
        nv.quantize_model(model)
    assert torch.equal(model(x), expected)
    model, hook = two_layers(), accelerate.hooks.AlignDevicesHook("cpu")
    accelerate.hooks.add_hook_to_module(model[0], hook)
    assert nv.quantize_model(model)[0]._hf_hook is hook
    assert nv.dequantize_model(model)[0]._hf_hook is hook


BERT = dict(SIZES, max_position_embeddings=16)
WHISPER = dict(
    SIZES, d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
    decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, decoder_start_token_id=1,
)  # fmt: skip


@pytest.mark.parametrize(
    ("class_name", "settings", "head"),
    [
        ("WhisperForConditionalGeneration", WHISPER, "proj_out"),
        ("BertForMaskedLM", BERT, "cls.predictions.decoder"),
        ("BertForQuestionAnswering", BERT, "qa_outputs"),
        ("LlamaForSequenceClassification", SIZES, "score"),
        (
            "Qwen2MoeForCausalLM",
            SIZES | SETTINGS["qwen3_moe"],
            "model.layers.0.mlp.shared_expert_gate",
        ),
    ],
)
def test_heads_and_routers_stay_float(class_name, settings, head):
    model = built(class_name, **settings)
    tied = dict(model.all_tied_weights_keys)
    nv.quantize_model(model, ignore=[..., "re:.*(q_proj|query)$"])
    assert type(model.get_submodule(head)) is torch.nn.Linear
    assert model.all_tied_weights_keys == tied
    assert any(name.endswith(("k_proj", "key")) for name in quantized_names(model))


def test_patterns():
    model = Made("llama").model
    with pytest.raises(ValueError, match="not a regular expression"):
        nv.quantize_model(model, ignore="re:(")
    with pytest.raises(ValueError, match=r"no module matches \['lm_haed', 're:mlp'\]"):
        nv.quantize_model(model, ignore=["re:.*self_attn$", "lm_haed", "re:mlp"])
    assert not quantized_names(model)
    nv.quantize_model(model, ignore=["re:.*self_attn$", "mlp.*_proj"])
    assert quantized_names(model) == ["lm_head"]


@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "GPT2ForSequenceClassification"])
def test_conv1d_is_named(class_name):
    with pytest.raises(TypeError, match=r"layer 'transformer\.h\.0\.attn\.c_attn'.*Conv1D"):
        nv.quantize_model(built(class_name, **SIZES))


def test_every_reason_at_once_with_the_patterns_that_mend_it():
    model = torch.nn.ModuleDict(
        {
            "blocks": torch.nn.ModuleList(torch.nn.MultiheadAttention(16, 2) for _ in range(5)),
            "odd": torch.nn.Linear(24, 16),
            "good": torch.nn.Linear(16, 16),
        }
    )
    with pytest.raises(ValueError) as caught:
        nv.quantize_model(model)
    _, subclasses, odd = str(caught.value).splitlines()
    assert "and 2 more" in subclasses and "ignore=[..., 'blocks.*.out_proj']" in subclasses
    assert "multiple of 16" in odd and "ignore=[..., 'odd']" in odd
    nv.quantize_model(model, ignore=[..., "blocks.*.out_proj", "odd"])
    assert quantized_names(model) == ["good"]


def test_mamba_runs():
    model = nv.quantize_model(Made("mamba", time_step_rank=16).model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", nv.PerformanceWarning)
        logits = logits_of(model)
    assert relative_error(logits, logits_of(nv.dequantize_model(model))) < 1e-5


@torch.no_grad()
def test_torch_s_encoder_runs_in_eval_mode():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    result = nv.quantize_model(model, ignore="self_attn")(x)
    torch.testing.assert_close(result, nv.dequantize_model(model)(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda weight, x: torch.nn.functional.linear(x, weight=weight),
        lambda weight, x: x @ weight.T,
        lambda weight, x: (weight @ x.T).T,
        lambda weight, x: x @ torch.cat([weight]).t(),
    ],
)
@pytest.mark.parametrize("factors", [None, torch.linspace(0.5, 2, 32)], ids=["plain", "awq"])
def test_a_weight_that_is_used_as_a_tensor(use, factors):
    layer = nv.NVFP4Linear(nv.quantize(torch.randn(8, 32)), pre_quant_scale=factors).float()
    x = torch.randn(3, 32)
    with pytest.warns(nv.PerformanceWarning, match="decoded for each use"):
        torch.testing.assert_close(use(layer.weight, x), layer(x))
    with pytest.raises(TypeError, match="frozen"):
        torch.nn.init.normal_(layer.weight)


def with_lora(model, size, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | settings)
    tuned = peft.get_peft_model(model, config)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape) * size)
    return tuned


def test_adapters_stay_float_and_train():
    model = with_lora(Made("llama").model, 0.1, modules_to_save=["o_proj"])
    trained = [p for p in model.parameters() if p.requires_grad]
    nv.quantize_model(model)
    assert len(quantized_names(model)) == 6
    attention = model.base_model.model.model.layers[0].self_attn
    assert attention.q_proj.base_layer.weight_global_scale == attention.k_proj.weight_global_scale
    model(TOKENS, labels=TOKENS).loss.backward()
    assert len(trained) == 5 and all(p.grad.any() for p in trained)


@pytest.mark.parametrize("size", [0.005, 2])  # far below a step, and past the global scale's range
def test_merging_keeps_the_adapters_change(device, tmp_path, size):
    base = nv.quantize_model(Made("llama", attention_bias=True).model.to(device, torch.float16))
    attention = base.model.layers[0].self_attn
    before, sibling = attention.q_proj.weight.dequantize(), attention.k_proj.weight.dequantize()
    model = with_lora(base, size, modules_to_save=["lm_head"])
    change = attention.q_proj.get_delta_weight("default").detach()
    head, bias = base.lm_head.modules_to_save["default"], attention.q_proj.bias.clone()
    assert nv.merge_adapters(model, allow_loss=size < 1) is base
    assert len(quantized_names(base)) == 7 and base.lm_head is head
    got = attention.q_proj.weight.dequantize() - before
    assert float((got * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)
    assert (got - change).norm() < 0.12 * (before + change).norm()
    assert torch.equal(attention.q_proj.bias, bias)
    assert torch.equal(attention.k_proj.weight.dequantize(), sibling)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as it would be if the scales were no longer shared
        nv.save_pretrained(base, tmp_path)


@pytest.mark.parametrize("activations", ["16bit", "nvfp4"])
def test_a_merge_keeps_most_of_the_effect_or_changes_nothing(device, activations):
    base = nv.quantize_model(Made("llama").model.to(device, torch.float16))
    unseen, refused = torch.randint(3, 64, (8, 24)), []
    without = logits_of(base, unseen)
    for size in (1e-4, 0.003, 0.01, 0.03, 0.3):
        model = with_lora(copy.deepcopy(base), size, target_modules="all-linear").train()
        adapted, modules = logits_of(model, unseen), list(model.modules())
        layers = [module for module in modules if isinstance(module, nv.NVFP4Linear)]
        for layer in layers:
            layer.activations = activations
        try:
            merged = nv.merge_adapters(model)
        except ValueError as error:
            assert "the outputs would be off by" in str(error) and "allow_loss=True" in str(error)
            assert list(model.modules()) == modules and all(each.training for each in modules)
            refused.append(size)
            merged = model
        for layer in merged.modules():
            if isinstance(layer, nv.NVFP4Linear):
                assert layer.activations == activations
                layer.activations = "16bit"
        error = (logits_of(merged, unseen) - adapted).norm()
        assert error == 0 if size in refused else error < 0.6 * (without - adapted).norm()
    assert refused[:2] == [1e-4, 0.003] and 0.3 not in refused


def test_an_untrained_adapter_merges_to_the_same_model():
    base = nv.quantize_model(Made("llama").model)
    logits = logits_of(base)
    assert torch.equal(logits_of(nv.merge_adapters(with_lora(base, 0))), logits)


def test_rounding_to_16_bits_counts_as_a_loss():
    model = with_lora(Made("llama").model.bfloat16(), 1e-4)
    with pytest.raises(ValueError, match="the outputs would be off by"):
        nv.merge_adapters(model)


def test_layers_that_tokens_do_not_reach_are_judged_by_their_weights():
    def adapted(size):
        return with_lora(nv.quantize_model(two_layers()), size, target_modules=["0"])

    with pytest.raises(ValueError, match=r"the weights would be off by .* do not run 0\)"):
        nv.merge_adapters(adapted(0.001))
    assert quantized_names(nv.merge_adapters(adapted(0.001), allow_loss=True)) == ["0", "1"]
    assert quantized_names(nv.merge_adapters(adapted(1))) == ["0", "1"]
    model = Made("llama").model
    model.model.spare = torch.nn.Linear(32, 32)
    model = with_lora(nv.quantize_model(model), 1, target_modules=["q_proj", "spare"])
    model.base_model.model.model.spare.lora_B["default"].weight.data *= 0.001
    with pytest.raises(ValueError, match=r"do not run model\.spare\)"):
        nv.merge_adapters(model)


@pytest.mark.parametrize(
    ("class_name", "settings", "target"),
    [
        ("BertModel", BERT, "value"),
        ("T5ForConditionalGeneration", dict(SIZES, d_kv=16, d_ff=32, num_layers=1), "v"),
    ],
)
def test_encoders_are_judged_by_their_outputs(class_name, settings, target):
    base = nv.quantize_model(built(class_name, **settings))
    with pytest.raises(ValueError, match="the outputs would be off by"):
        nv.merge_adapters(with_lora(copy.deepcopy(base), 1e-4, target_modules=[target]))
    assert nv.merge_adapters(with_lora(base, 1, target_modules=[target])) is base


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path):
    base = nv.quantize_model(Made("llama", tie_word_embeddings=True).model)
    model = with_lora(base, 0.3, target_modules=["lm_head"])
    adapted = logits_of(model)
    merged = nv.merge_adapters(model)
    merged.tie_weights()
    nv.save_pretrained(merged, tmp_path)
    for each in (merged, nv.from_pretrained(tmp_path, device="cpu")):
        assert relative_error(logits_of(each), adapted) < 1e-5


def test_merging_into_fp8_mxfp4_and_float_layers(tmp_path):
    source = Made("llama").quantize("q_proj", "fp8-blocks").quantize("down_proj", "mxfp4")
    tuned = with_lora(
        source.loaded(tmp_path), 0.1, target_modules=["q_proj", "v_proj", "down_proj"]
    )
    expected = logits_of(tuned)
    tuned.save_pretrained(tmp_path)
    merged = nv.merge_adapters(nv.from_pretrained(tmp_path, device="cpu"))  # has no PeftModel
    assert merged.model.layers[0].self_attn.q_proj.weight.block == (32, 64)
    error, without = (relative_error(logits_of(m), expected) for m in (merged, source.model))
    assert error < 0.3 * without


def test_merging_changes_all_or_nothing():
    model = with_lora(nv.quantize_model(Made("llama").model), 0.1)
    model.base_model.model.model.layers[0].mlp.down_proj.lora_A["default"].weight.data[0] = (
        torch.nan
    )
    modules = list(model.modules())
    with pytest.raises(ValueError, match="down_proj': it holds NaN"):
        nv.merge_adapters(model)
    assert list(model.modules()) == modules
    with pytest.raises(ValueError, match="has none"):
        nv.merge_adapters(two_layers())


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("kind", ["modelopt", "fp8"])
def test_peft_s_own_merge_points_to_ours(tmp_path, kind, safe_merge):
    source = Made("llama").quantize("q_proj", kind).quantize("down_proj")
    model = with_lora(source.loaded(tmp_path), 0.1)
    logits = logits_of(model)
    with pytest.raises(TypeError, match="merge_adapters"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits_of(model), logits)
    merged = nv.dequantize_model(model).merge_and_unload()
    assert relative_error(logits_of(merged), logits) < 1e-5
