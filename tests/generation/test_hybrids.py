"""optimize, on models with convolution and recurrent states, and rotary scaling that switches."""

import sys
import types
import warnings

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.nn.fp8 import FP8Linear
from nvfp4_cutlass.ops import delta_rule
from tests.support.generation import (
    SIZES,
    assert_agrees_with_forward,
    assert_agrees_with_plain,
    cache_in,
    compilations,
    last_graph,
    left_padded,
    quantized,
    tiny,
)

transformers = pytest.importorskip("transformers")
from nvfp4_cutlass.generation import capture, segments, trace  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:generate.. (is not sped up|runs layers)")
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# Every expert is chosen, so that rounding cannot change the choice.
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
NEMOTRON = {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": None}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON |= EXPERTS | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32}
HYBRIDS = {
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "nemotron_h": NEMOTRON | {"chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
    | {"mamba_d_ssm": 128, "mamba_chunk_size": 8, "num_hidden_layers": 1},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "factor": 4.0}


def assert_two_turns_agree(model, batch):
    prompt, mask = left_padded(batch, 9)
    first, _ = assert_agrees_with_plain(model, prompt, mask, max_new_tokens=4)
    assert_agrees_with_plain(model, prompt.flip(0), mask.flip(0), max_new_tokens=2)
    longer = torch.cat((first.sequences.cpu(), prompt[:, -3:]), 1)
    mask = torch.nn.functional.pad(mask, (0, 7), value=1)
    assert_agrees_with_forward(model, longer, mask, max_new_tokens=4, **cache_in(first))


@pytest.mark.parametrize("kind", HYBRIDS)
def test_padded_batches_over_two_turns(device, counts, kind):
    assert_two_turns_agree(nv.optimize(tiny(kind, device, **HYBRIDS[kind])), 3)
    assert counts["captures"] == 1 and counts["replays"] == 7


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "more"), [("qwen3_next", QWEN_EXPERTS), ("qwen3_5_text", {})])
def test_further_delta_nets_over_two_turns(cuda, counts, kind, more):
    assert_two_turns_agree(nv.optimize(tiny(kind, cuda, **DELTA_NET, **more)), 3)
    assert counts["captures"] == 1 and counts["replays"] == 7


def test_recurrent_states_survive_a_growing_cache(device, counts):
    model = nv.optimize(tiny("qwen3_5_text", device, **DELTA_NET))
    assert_agrees_with_plain(model, *left_padded(1, 30))
    assert counts["traces"] == 1 and counts["captures"] == 2 and counts["replays"] == 5
    assert len(last_graph(model).find_nodes(op="call_function", target=delta_rule.step)) == 1


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "nemotron_h"])
def test_one_text_and_a_batch_share_a_trace(device, counts, monkeypatch, kind):
    model = nv.optimize(tiny(kind, device, **HYBRIDS[kind]))
    compiled = compilations(monkeypatch) if model.device.type == "cpu" else None
    for batch in (1, 3):
        assert_agrees_with_plain(model, *left_padded(batch, 9), max_new_tokens=3)
    assert counts["traces"] == 1 and counts["captures"] == 2
    assert compiled is None or len(compiled) == len(segments._compiled) > 0


@pytest.mark.gpu
def test_a_delta_net_compiles_nothing_for_its_first_batch(cuda, counts, monkeypatch):
    monkeypatch.setattr(segments, "_compiled", {})
    model = nv.optimize(tiny("qwen3_5_text", cuda, **DELTA_NET))
    assert_agrees_with_plain(model, *left_padded(1, 9), max_new_tokens=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (2, 7):
            assert_agrees_with_plain(model, *left_padded(batch, 9), max_new_tokens=3)
    assert counts["traces"] == 1 and counts["captures"] == 3


def test_a_batch_size_that_the_trace_fixed_is_not_compiled_as_a_symbol(counts, monkeypatch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] == 1 else x

    sizes = set()
    monkeypatch.setattr(
        segments, "mark_dynamic", lambda x, axes: sizes.update(x.shape[axis] for axis in axes)
    )
    model = tiny("qwen3_5_text", **DELTA_NET)
    model.model.norm = Branching().eval()
    assert_agrees_with_plain(nv.optimize(model))
    assert sizes == {32}  # Only the cache's room varies.


def test_a_state_that_is_read_again_is_not_updated_early(counts, monkeypatch):
    def with_the_old_state(*args, initial_state, **keywords):
        out, state = own(*args, initial_state=initial_state, **keywords)
        return out + initial_state[:, None, :, 0], state

    qwen = transformers.models.qwen3_5.modeling_qwen3_5
    own = qwen.torch_recurrent_gated_delta_rule
    monkeypatch.setattr(qwen, "torch_recurrent_gated_delta_rule", with_the_old_state)
    assert_agrees_with_plain(nv.optimize(tiny("qwen3_5_text", **DELTA_NET)))
    assert counts["replays"] == 5


def test_a_failed_build_leaves_the_states_as_they_were(counts, monkeypatch):
    def fail(capturer, run):
        run()
        raise RuntimeError("no compiler")

    monkeypatch.setattr(capture.Capturer, "warm_up", fail)
    with pytest.warns(nv.PerformanceWarning, match="no compiler"):
        assert_agrees_with_forward(nv.optimize(tiny("lfm2", **HYBRIDS["lfm2"])))


def test_fp8_layers_among_them(device, counts):
    model = tiny("qwen3_5_text", device, **DELTA_NET)
    mixer = model.model.layers[0].linear_attn
    for name in ("in_proj_qkv", "in_proj_z", "out_proj"):
        old = getattr(mixer, name)
        data = torch.randn(old.out_features, old.in_features, device=device)
        scale = data.new_full((1, 1), 0.2)
        setattr(
            mixer,
            name,
            FP8Linear(FP8Tensor(data.to(torch.float8_e4m3fn), scale, model.dtype)).eval(),
        )
    assert_agrees_with_plain(nv.optimize(model))
    assert counts["replays"] == 5


def test_an_image_in_the_prompt(device, counts):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    text = SIZES | DELTA_NET | {"rope_parameters": rope | {"mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(
        text_config=text | {"initializer_range": 0.2}, vision_config=vision, image_token_id=127
    )
    model = nv.optimize(quantized(transformers.Qwen3_5ForConditionalGeneration(config), device))
    for batch, side in ((3, 4), (4, 6)):
        prompt, mask = left_padded(batch, 16)
        prompt[:, 4 : 4 + side**2 // 4] = 127
        images = {
            "pixel_values": torch.randn(batch * side**2, 24),
            "image_grid_thw": torch.tensor([[1, side, side]] * batch),
            "mm_token_type_ids": (prompt == 127).int(),
        }
        images = {name: tensor.to(device) for name, tensor in images.items()}
        first, _ = assert_agrees_with_plain(model, prompt, mask, max_new_tokens=3, **images)
    assert counts["traces"] == counts["captures"] == 1 and counts["replays"] == 4

    longer = torch.cat((first.sequences.cpu(), prompt[:, -3:]), 1)
    mask = torch.nn.functional.pad(mask, (0, 6), value=1)
    assert_agrees_with_plain(model, longer, mask, max_new_tokens=3, **cache_in(first))
    assert counts["replays"] == 6


def test_a_package_of_kernels_is_left_out_of_the_trace(counts, monkeypatch):
    def kernel(x):
        assert type(x) is torch.Tensor  # Triton could not take a traced one.
        return own(x)

    llama = transformers.models.llama.modeling_llama
    model, own = nv.optimize(tiny("llama", num_hidden_layers=1)), llama.rotate_half
    monkeypatch.setitem(sys.modules, "kernel_package", types.SimpleNamespace(rotate_half=kernel))
    prefer = transformers.integrations.hub_kernels.use_kernel_func_from_hub_with_fallback
    monkeypatch.setattr(llama, "rotate_half", prefer("rotate_half", "kernel_package")(own))
    assert_agrees_with_forward(model)
    assert counts["replays"] == 5


@pytest.mark.parametrize(
    ("rope", "longest"),
    [(LONGROPE, 48), ({"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, 12)],
)
def test_rotary_scaling_switches_within_a_step(device, counts, rope, longest):
    settings = {"rope_parameters": rope, "max_position_embeddings": longest}
    model = nv.optimize(tiny("llama", device, num_hidden_layers=1, **settings))
    for batch, length in ((4, 20), (3, 4), (3, 9)):
        assert_agrees_with_plain(model, *left_padded(batch, length), max_new_tokens=7)
    assert counts["traces"] == counts["captures"] == 1 and counts["replays"] == 18


def test_a_range_that_is_made_on_the_host_becomes_a_constant():
    device = torch.device("meta")
    x = torch.empty(4, device=device)

    def traced(make):
        def call(given):
            return given["x"] + make().to(device)

        return trace.trace(call, {"x": trace.Sized(x)}, trace.Symbols({"batch": 2}), device)

    assert "arange" not in traced(lambda: torch.arange(0, 8, 2)).graph.python_code("self").src
    with pytest.raises(trace.UnsupportedError, match="uses both cpu and meta"):
        traced(lambda: torch.rand(4))


def test_phi_4_mini_over_two_turns(device, counts):
    rope = LONGROPE | {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    rope |= {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 24}
    lengths = {"original_max_position_embeddings": 24, "max_position_embeddings": 96}
    model = tiny("phi3", device, rope_parameters=rope, tie_word_embeddings=True, **lengths)
    assert_two_turns_agree(nv.optimize(model), 3)
    assert counts["captures"] == 1 and counts["replays"] == 7


def test_phi_drops_its_cache_at_its_original_length(device, counts):
    lengths = {"original_max_position_embeddings": 12, "max_position_embeddings": 48}
    model = nv.optimize(
        tiny("phi3", device, rope_parameters=LONGROPE, sliding_window=99, **lengths)
    )
    assert_agrees_with_plain(model, *left_padded(3, 14))
    with warnings.catch_warnings():
        # Older releases of transformers never build the cache again.
        warnings.filterwarnings("ignore", ".*drops its cache at each token")
        assert_agrees_with_plain(model, *left_padded(3, 9), max_new_tokens=8)
    assert counts["traces"] == 1 and counts["replays"] >= 8
