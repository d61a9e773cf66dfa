"""Small mixtures of experts, in each layout that producers write."""

import nvfp4_cutlass as nv
from tests.support.producers import Made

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
