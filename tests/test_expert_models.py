"""Mixtures of experts, in each layout that producers write."""

import copy
import pickle

import pytest
import torch
from producers import TOKENS, Made, logits_of, relative_error

import nvfp4_cutlass as nv
from nvfp4_cutlass.nn.unfused import UnfusedExperts

transformers = pytest.importorskip("transformers")

LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": LOCAL,
    "granitemoe": LOCAL,
    "gpt_oss": LOCAL | {"swiglu_limit": 1.5},
    "llama4_text": LOCAL | {"intermediate_size_mlp": 32},
    "glm4_moe": ROUTED | {"num_hidden_layers": 2, "routed_scaling_factor": 2.5},
    "nemotron_h": ROUTED | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2,
                            "moe_shared_expert_intermediate_size": 32},
}  # fmt: skip
CLAMPED = nv.ClampedSwiGLU(limit=1.5)
EXPERTS = "model.layers.0.mlp.experts"


def made(model_type="qwen3_moe", **settings):
    return Made(model_type, **SETTINGS[model_type] | settings)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def mixtral(naming):
    return (
        made("mixtral")
        .split_experts("compressed-tensors", naming)
        .rename("mlp", "block_sparse_moe")
    )


CASES = {
    "one by one": (lambda: made().split_experts().quantize(r"\.\w_proj"), "silu"),
    "numbered last": (lambda: made().split_experts(naming="{side}_proj.{expert}"), "silu"),
    "mxfp4 one by one": (lambda: made().split_experts("mxfp4"), "silu"),
    "stacked": (lambda: made().stack_experts(), "silu"),
    "stacked and transposed": (lambda: made().stack_experts(is_transposed=True), "silu"),
    "gelu": (lambda: made(hidden_act="gelu").stack_experts("compressed-tensors"), "gelu"),
    "gelu_tanh": (lambda: made(hidden_act="gelu_pytorch_tanh").stack_experts(), "gelu_tanh"),
    "mixtral's w1": (lambda: mixtral("{expert}.w{number}"), "silu"),
    "mixtral's gate_proj": (lambda: mixtral("{expert}.{side}_proj"), "silu"),
    "granite": (lambda: made("granitemoe").split_experts(), "silu"),
    "shared and dense": (lambda: made("glm4_moe").split_experts().quantize("shared.*"), "silu"),
    "no gate": (lambda: made("nemotron_h").split_experts().rename("^model", "backbone"), "relu2"),
    "gpt-oss": (lambda: made("gpt_oss").stack_experts("mxfp4"), CLAMPED),
    "gpt-oss by modelopt": (lambda: made("gpt_oss").stack_experts(is_transposed=True), CLAMPED),
    "gpt-oss one by one": (lambda: made("gpt_oss").split_experts(), CLAMPED),
    "llama 4": (lambda: made("llama4_text").stack_experts(is_transposed=True), "silu"),
    "llama 4 one by one": (lambda: made("llama4_text").split_experts("compressed-tensors"), "silu"),
    "another activation": (lambda: made(hidden_act="mish").split_experts(), None),
    "a clamped gelu": (lambda: made(hidden_act="gelu_10").stack_experts(), None),
    "llama 4 with relu": (lambda: made("llama4_text", hidden_act="relu").stack_experts(), None),
    "fp8": (lambda: made().split_experts("fp8-blocks").quantize("q_proj"), None),
    "fp8 whole": (lambda: made("gpt_oss").stack_experts("fp8-rows", True).quantize("q_proj"), None),
}  # fmt: skip


@pytest.mark.parametrize("case", ["mixtral's w1", "no gate"])
def test_floats_that_transformers_renames_get_the_dtype_that_was_asked_for(tmp_path, case):
    source = CASES[case][0]()
    model = nv.from_pretrained(source.write(tmp_path / "4"), device="cpu", dtype=torch.float16)
    source.model.save_pretrained(tmp_path / "float")
    plain = type(source.model).from_pretrained(tmp_path / "float", dtype=torch.float16).state_dict()
    ours = {name: tensor.dtype for name, tensor in model.state_dict().items() if name in plain}
    assert len(ours) > 4 and ours == {name: plain[name].dtype for name in ours}


@pytest.mark.parametrize("case", CASES)
def test_experts_load_and_save(device, tmp_path, case):
    make, activation = CASES[case]
    source = make()
    model = source.loaded(tmp_path / "first", device)
    (experts,) = experts_of(model)
    if activation is CLAMPED:  # transformers 5.17 ignores the config's limit
        activation = nv.ClampedSwiGLU(limit=experts_of(source.model)[0].limit)
    if activation:
        assert (type(experts), experts.activation) == (nv.NVFP4Experts, activation)
    else:
        assert type(experts) is UnfusedExperts
    values = sum(parameter.numel() for parameter in experts_of(source.model)[0].parameters())
    held = sum(tensor.untyped_storage().nbytes() for tensor in experts.state_dict().values())
    assert held < values * (1.15 if "fp8" in case else 0.7)
    assert model.num_parameters() == source.model.num_parameters()
    model.save_pretrained(tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device=device)
    assert torch.equal(logits_of(again), logits_of(model))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_stacked_experts_with_a_global_scale_each_for_gate_and_up(tmp_path, model_type):
    source = made(model_type).stack_experts()
    module, key = source.model.get_submodule(EXPERTS), f"{EXPERTS}.gate_up_proj_weight_scale_2"
    source.tensors[key] = source.tensors[key][:, None] * torch.tensor([1, 0.5])
    up = module.gate_up_proj[..., 1::2] if module.is_transposed else module.gate_up_proj[:, 32:]
    up *= 0.5
    source.loaded(tmp_path)


@pytest.mark.skipif("ergo" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_a_norm_after_each_expert(device, tmp_path):
    dense = {"first_dense_intermediate_size": 32, "shared_intermediate_size": 32}
    source = Made("ergo", **SETTINGS["qwen3_moe"], **dense, num_hidden_layers=2).split_experts()
    for experts in experts_of(source.model):
        for scales in experts.post_expert_norm.parameters():
            scales.uniform_(0.5, 2)
    model = source.loaded(tmp_path / "first", device)
    assert {type(experts) for experts in experts_of(model)} == {UnfusedExperts}
    model.save_pretrained(tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device=device, dtype=torch.float16)
    source.assert_same(again)
    assert experts_of(again)[0].post_expert_norm.weight.dtype == torch.float32  # as its class asks


def test_float_experts_in_one_layer_and_4bit_ones_in_another(tmp_path):
    source = made("mixtral", num_hidden_layers=2).split_experts("float", pattern=r"layers\.0")
    model = source.split_experts().rename("mlp", "block_sparse_moe").loaded(tmp_path / "first")
    assert [isinstance(each, nv.NVFP4Experts) for each in experts_of(model)] == [False, True]
    model.save_pretrained(tmp_path / "again")
    source.assert_same(nv.from_pretrained(tmp_path / "again", device="cpu"))


def test_experts_that_calibration_never_reached(tmp_path):
    source = made().split_experts()
    source.tensors[f"{EXPERTS}.0.up_proj.input_scale"] = torch.tensor(torch.inf)
    # What ModelOpt makes of a weight that is all zeros.
    source.model.get_submodule(EXPERTS).down_proj[1] = 0
    source.tensors[f"{EXPERTS}.1.down_proj.weight_scale"].view(torch.uint8).fill_(0x7F)
    source.tensors[f"{EXPERTS}.1.down_proj.weight_scale_2"] = torch.tensor(0.0)
    source.loaded(tmp_path)
    model = nv.from_pretrained(tmp_path, device="cpu", dtype=torch.float32, activations="nvfp4")
    assert 0.01 < relative_error(logits_of(model), logits_of(source.model)) < 0.5


def test_unfused_experts_as_a_module(device, tmp_path):
    source = made(hidden_act="mish").split_experts()
    model = source.loaded(tmp_path, device)
    ours, theirs = experts_of(model)[0], experts_of(source.model)[0]
    x, weights = torch.randn(5, 64, requires_grad=True), torch.rand(5, 2)
    ids = torch.tensor([[0, 3], [3, -1], [4, 1], [1, 1], [9, -7]])
    is_known = (ids >= 0) & (ids < 4)
    expected = theirs(x, ids * is_known, weights * is_known)
    weights = weights.masked_fill(~is_known, torch.nan)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        result = each(x.to(device, model.dtype), ids.to(device), weights.to(device)).float().cpu()
        assert relative_error(result.detach(), expected.detach()) < 3e-3
    grads = [torch.autograd.grad(y.square().sum(), x)[0] for y in (result, expected)]
    assert relative_error(*grads) < 3e-3


def test_unfused_experts_say_that_they_keep_16_bits(tmp_path):
    with pytest.warns(nv.PerformanceWarning, match="always 16-bit activations"):
        made(hidden_act="mish").split_experts().loaded(tmp_path, activations="nvfp4")


def test_generate(device, tmp_path):
    source = made("gpt_oss").stack_experts("mxfp4")
    greedy = {"max_new_tokens": 3, "do_sample": False}
    tokens = source.loaded(tmp_path, device).generate(TOKENS.to(device), **greedy)
    assert torch.equal(tokens.cpu(), source.model.generate(TOKENS, **greedy))


def without(pattern):
    def change(source):
        source.tensors = {k: v for k, v in source.tensors.items() if pattern not in k}

    return change


def stored_as(name, kind):
    def change(source):
        without(name)(source)
        source.store(f"{EXPERTS}.{name}", torch.randn(32, 64), kind)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("2.up_proj"), "the up weight is missing.* experts 2"),
        (without("down_proj"), "the down weight is missing"),
        (without("1.gate_proj.weight_scale_2"), "1.gate_proj': weight_scale_2 is missing"),
        (stored_as("2.up_proj", "float"), "not quantized as the others are, for experts 2"),
        (stored_as("2.up_proj", "fp8"), "not all in one format"),
        (stored_as("4.up_proj", "modelopt"), "5 up weights for the 4 experts"),
        (lambda s: s.config.update(moe_intermediate_size=48), r"gate is \[32, 64\], not \[48"),
        (lambda s: s.tensors.update({f"{EXPERTS}.0.up_proj.bias": torch.ones(32)}), "for a bias"),
        (
            lambda s: s.tensors.update({f"{EXPERTS}.0.up_proj.pre_quant_scale": torch.ones(64)}),
            "pre_quant_scale",
        ),
    ],
)
def test_experts_that_cannot_run_are_refused_by_name(tmp_path, change, cause):
    change(source := made().split_experts())
    with pytest.raises(ValueError, match=f"layer '{EXPERTS}.*{cause}"):
        source.loaded(tmp_path)
