"""optimize, on models whose layers all have attention."""

import copy
import gc
import pickle
import runpy
import threading
import warnings
import weakref
from collections import Counter

import pytest
import safetensors.torch
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime.device import named_gpu
from tests.support import faulty
from tests.support.generation import (
    GREEDY,
    PROMPT,
    WITH_LOGITS,
    assert_agrees_with_forward,
    assert_agrees_with_plain,
    compilations,
    last_graph,
    left_padded,
    sample,
    tiny,
)
from tests.support.paths import ROOT

transformers = pytest.importorskip("transformers")
from nvfp4_cutlass.generation import capture, fusion, sampling, segments  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:generate.. is not sped up")
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA_WITH_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 16,
}


def name_of(node):
    return getattr(node.target, "__name__", "").strip("_").removesuffix(".default")


def launches(model):
    """How often each kind of product is in the last step."""
    found = Counter(map(name_of, last_graph(model).nodes))
    names = ("linear", "fp8_linear", "gated", "quantized_mlp", "with_residual", "moe", "attend")
    found["attend"] += found["attend_to_new"]
    return {name: found[name] // model.config.num_hidden_layers for name in names if found[name]}


@pytest.mark.parametrize(
    ("name", "per_layer"),
    [
        ("llama-ct-nvfp4a16", {"linear": 1, "gated": 1, "with_residual": 2}),
        ("llama-ct-mixed", {"fp8_linear": 2, "gated": 1, "with_residual": 1}),
        ("qwen3moe-ct-nvfp4-unfused", {"linear": 1, "with_residual": 1, "moe": 1}),
        ("gptoss-mxfp4", {"moe": 1}),
    ],
)
def test_samples(device, counts, name, per_layer):
    model = sample(name, device)
    assert nv.optimize(model) is model
    assert_agrees_with_forward(model, max_new_tokens=12)
    assert counts["replays"] == 11 and launches(model) == per_layer | {"attend": 1}


def test_each_layer_keeps_its_mode(counts, monkeypatch):
    toy, model = faulty.install_rounding(monkeypatch), sample("llama-ct-nvfp4a16", "cpu")
    model.to(torch.bfloat16)
    for name, layer in model.named_modules():
        if name.endswith(("gate_proj", "up_proj", "down_proj", "q_proj")):
            layer.activations = "8bit"
    nv.optimize(model).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, min_new_tokens=3)
    assert launches(model) == {"linear": 2, "gated": 1, "with_residual": 2, "attend": 1}
    hidden, inner = model.config.hidden_size, model.config.intermediate_size
    assert {(p.n, p.k, *sorted(p.features)) for p in toy.problems if p.m == 1} == {
        (hidden, hidden),
        (inner, hidden, "activation", "gate"),
        (hidden, inner, "residual"),
    }


@pytest.mark.parametrize(
    ("kind", "settings", "per_layer"),
    [
        ("qwen2", {}, {"linear": 1, "gated": 1, "with_residual": 2}),
        ("mistral", {"sliding_window": 4}, {"linear": 1, "gated": 1, "with_residual": 2}),
        ("phi3", {}, {"linear": 2, "with_residual": 2}),
        ("gemma3_text", {"sliding_window": 8}, {"linear": 3, "gated": 1}),
        ("gemma4_text", GEMMA_WITH_SHARED_KEYS, {"linear": 5, "gated": 1}),
        ("granite", {"residual_multiplier": 0.5}, {"linear": 3, "gated": 1}),
    ],
)
def test_each_architecture_gets_the_fusions_that_fit_it(counts, kind, settings, per_layer):
    model = nv.optimize(tiny(kind, **settings))
    assert_agrees_with_forward(model)
    assert launches(model) == per_layer | {"attend": 1}


@pytest.mark.parametrize(
    ("name", "arch", "per_layer"),
    [
        ("llama-ct-nvfp4", "sm_90", {"linear": 3, "gated": 1}),
        ("llama-ct-nvfp4", "sm_120", {"linear": 2, "quantized_mlp": 1}),
        ("llama-ct-nvfp4a16", "sm_120", {"linear": 3, "gated": 1}),  # It has no input scales.
    ],
)
def test_w4a4_layers_are_fused_and_still_quantize(counts, monkeypatch, name, arch, per_layer):
    monkeypatch.setattr(fusion, "gpu_of", lambda device: named_gpu(arch))
    model = nv.optimize(sample(name, activations="nvfp4"))
    assert_agrees_with_plain(model, *left_padded(3, 6))
    assert counts["replays"] == 5 and launches(model) == per_layer | {"attend": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-ct-nvfp4", "llama-ct-nvfp4a16"])
def test_a_captured_w4a4_step_gives_what_it_does_uncaptured(cuda, counts, monkeypatch, name):
    """The plain model is no measure in 16 bits, where other rounding tips the next codes."""
    model, results = nv.optimize(sample(name, cuda, activations="nvfp4")), []
    for _ in range(2):
        results.append(model.generate(PROMPT.to(cuda), **GREEDY, **WITH_LOGITS).logits)
        model.generate.__self__.steps.graphs.clear()
        monkeypatch.setattr(capture.Capturer, "capture", lambda _, run: run)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert counts["replays"] == 5


def test_w4a4_layers_share_an_input_only_while_their_scales_agree(counts):
    model = nv.optimize(sample("llama-ct-nvfp4", activations="nvfp4"))
    assert_agrees_with_plain(model)
    for layer in model.model.layers:
        layer.mlp.up_proj.input_scale.mul_(0.3)
        layer.self_attn.v_proj.input_scale.mul_(0.3)
    assert_agrees_with_plain(model)
    assert counts["traces"] == 2 and launches(model) == {"linear": 6, "attend": 1}


def test_a_router_that_we_do_not_fuse_sorts_in_place_of_topk(counts):
    assert_agrees_with_forward(nv.optimize(sample("gptoss-mxfp4")))
    code = "".join(key[0] for key in segments._compiled)
    assert "top_by_sorting" in code and "topk" not in code


@pytest.mark.parametrize(
    ("kind", "settings", "middle"),
    [
        ("llama", {}, "gated with_residual"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, "top_k_of_softmax moe"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "top_k_of_softmax moe"),
        ("phi3", {"partial_rotary_factor": 0.5}, "linear run_segment with_residual"),
    ],
)
def test_a_layer_runs_little_but_our_kernels(counts, kind, settings, middle):
    model = tiny(kind, **settings)
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("mlp.gate.weight"):
            weight.data.normal_()
    assert_agrees_with_forward(nv.optimize(model), *left_padded(3, 9))
    calls = (node for node in last_graph(model).nodes if node.op == "call_function")
    names = " ".join(name_of(node) for node in calls if segments._computes(node))
    assert names.endswith(
        f"normalize linear attend_to_new with_residual normalize {middle} normalize mm"
    )


def test_layers_share_their_compiled_segments(counts):
    assert_agrees_with_forward(nv.optimize(tiny("llama", num_hidden_layers=5)))
    assert 0 < counts["segments"] <= 5


def test_a_new_prompt_length_compiles_and_captures_nothing(device, counts):
    model = nv.optimize(sample(device=device))
    with torch.inference_mode():
        assert_agrees_with_forward(model)
    before = counts["segments"]
    for length in (1, 19, 2):
        assert_agrees_with_forward(model, torch.randint(1, 128, (1, length)))
    assert counts["captures"] == 1 and counts["segments"] == before and counts["replays"] == 20


def test_padded_batches(device, counts):
    model, prompt = nv.optimize(sample(device=device)), torch.randint(1, 128, (3, 9))
    assert_agrees_with_forward(
        model, prompt, (torch.arange(9) >= torch.tensor([[0], [7], [3]])) * 1
    )
    assert_agrees_with_forward(model, prompt)
    assert counts["captures"] == 1 and counts["replays"] == 10


@pytest.mark.parametrize("window", [None, 5, 33])
def test_the_cache_grows_without_compiling(device, counts, window):
    model = nv.optimize(
        tiny("mistral", device, sliding_window=window, num_hidden_layers=1, head_dim=64)
    )
    assert_agrees_with_forward(model)
    before = counts["segments"]
    assert_agrees_with_forward(model, torch.randint(1, 128, (1, 30)))
    assert counts == Counter(traces=1, segments=before, captures=2, replays=10)


def test_batches_share_a_program_and_a_few_graphs(device, counts):
    # Every expert is chosen, so that rounding cannot change the choice.
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    model = nv.optimize(tiny("qwen3_moe", device, num_hidden_layers=1, head_dim=64, **experts))
    assert_agrees_with_forward(model, *left_padded(1, 9), max_new_tokens=3)
    before = counts["segments"]
    for batch in (3, 2, 17, 20):
        assert_agrees_with_forward(model, *left_padded(batch, 9), max_new_tokens=3)
    assert counts == Counter(traces=1, segments=before, captures=4, replays=10)


def test_torch_compiles_a_segment_once_for_all_sizes(counts, monkeypatch):
    compiled = compilations(monkeypatch)
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    for batch, length in ((1, 5), (16, 5), (4, 70)):
        assert_agrees_with_forward(model, *left_padded(batch, length), max_new_tokens=2)
    assert len(compiled) == len(segments._compiled) > 0


def test_a_compiler_that_fails_on_a_symbol_for_one_text_gets_a_number(counts, monkeypatch):
    refused = []

    def refuse_ones(inputs):
        if any(isinstance(x, torch.SymInt) and x.node.hint == 1 for x in inputs):
            refused.append(len(inputs))
            raise AssertionError("256 not divisible by 16*s0")

    compiled = compilations(monkeypatch, refuse_ones)
    assert_agrees_with_forward(nv.optimize(tiny("llama", num_hidden_layers=1)))
    assert 0 < len(refused) <= len(compiled) == len(segments._compiled) and counts["replays"] == 5


def test_a_branch_on_the_batch_size_is_traced_again(counts):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 1 else x

    model = tiny("llama", num_hidden_layers=1)
    model.model.norm = Branching().eval()
    for batch in (2, 1, 8):
        assert_agrees_with_forward(nv.optimize(model), *left_padded(batch, 5), max_new_tokens=2)
    assert counts["traces"] == 2


def test_building_a_step_leaves_a_buffer_as_it_was(counts):
    class Counting(torch.nn.Module):
        def forward(self, x):
            self.calls[:1].add_(1)
            return x * self.calls[0]

    model = tiny("llama", num_hidden_layers=1)
    model.model.norm = Counting().eval()
    model.model.norm.register_buffer("calls", torch.zeros(2))
    nv.optimize(model).generate(PROMPT, **GREEDY)
    assert model.model.norm.calls.tolist() == [6, 0] and counts["replays"] == 5


def test_max_cache_len_makes_room_ahead(counts):
    model = nv.optimize(sample())
    assert_agrees_with_forward(model, torch.randint(1, 128, (1, 30)), max_cache_len=40)
    assert counts["captures"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"prompt_lookup_num_tokens": 3}], ids=["plain", "lookup"])
def test_a_step_that_is_first_compiled_for_a_long_text(cuda, counts, monkeypatch, keywords):
    """The compiler goes by the first sizes that it sees, and splits a reduction past 8192."""
    monkeypatch.setattr(segments, "_compiled", {})
    model = nv.optimize(tiny("llama", cuda, num_hidden_layers=1))
    assert_agrees_with_plain(model, PROMPT.repeat(1, 3), max_cache_len=20000, **keywords)
    assert counts["replays"] > 0


def test_sampling_stopping_and_streaming_are_as_before(counts):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def run(**keywords):
        torch.manual_seed(1)
        options, streamer = GREEDY | {"do_sample": True, "repetition_penalty": 1.3}, Streamer()
        options["top_p"] = 0.8
        return model.generate(PROMPT, streamer=streamer, **(options | keywords)).tolist(), streamer

    model = sample()
    last = run()[0][0][-3]
    before = run(eos_token_id=last), run(num_return_sequences=2)
    nv.optimize(model)
    assert (run(eos_token_id=last), run(num_return_sequences=2)) == before
    assert len(before[0][0][0]) <= 10 and counts["replays"] > 5


@pytest.mark.parametrize("name", ["llama-ct-nvfp4a16", "gptoss-mxfp4"])
def test_a_returned_cache_is_the_caller_s_own_and_can_be_continued(device, counts, name):
    model = nv.optimize(sample(name, device))
    stop = assert_agrees_with_forward(model).sequences[0, -2]
    first = assert_agrees_with_forward(model, eos_token_id=int(stop))
    (keyword,) = {"cache", "past_key_values"} & set(first)
    assert first[keyword].get_seq_length() == first.sequences.shape[1] - 1
    assert_agrees_with_forward(model, PROMPT + 1)
    longer = torch.cat((first.sequences.cpu(), PROMPT), 1)
    assert_agrees_with_forward(model, longer, **{keyword: first[keyword]})
    assert counts["captures"] == 1


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 0.9, 1), (50, 0.7, 1), (999, 0.01, 3)])
def test_merged_filters_keep_what_transformers_own_keep(device, top_k, top_p, kept):
    own = [transformers.TopKLogitsWarper(top_k)] if top_k else []
    own += [transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=kept)]
    merged = [*own]
    sampling.merge_filters(merged)
    scores = torch.randn(8, 300).mul(8).round().div(4).to(device)  # They tie often.
    scores[:, :9] = -torch.inf
    assert [*map(type, merged)] == [sampling.TopKAndTopP]
    ours, theirs = (transformers.LogitsProcessorList(each)(None, scores) for each in (merged, own))
    # Where the cut falls among equal scores, torch's sort may keep any of them.
    assert torch.equal(ours.sort().values, theirs.sort().values)
    assert ((ours == scores) | (ours == -torch.inf)).all()


def test_a_late_stop_leaves_no_trace(device, counts):
    """On a GPU, the host reads the stop flag a step late."""
    model = nv.optimize(sample(device=device))
    whole = model.generate(PROMPT.to(device), **GREEDY)[0].tolist()
    for stop in whole[6::2]:
        cut = model.generate(PROMPT.to(device), **GREEDY | {"eos_token_id": stop})[0].tolist()
        assert cut == whole[: whole.index(stop, 6) + 1]


def test_embeddings_and_chunks_as_the_prompt(counts):
    model = sample()
    embeddings = model.get_input_embeddings()(PROMPT).detach()
    plain = model.generate(inputs_embeds=embeddings, **GREEDY)
    assert torch.equal(nv.optimize(model).generate(inputs_embeds=embeddings, **GREEDY), plain)
    assert_agrees_with_forward(model, prefill_chunk_size=5)
    assert counts["replays"] >= 10


def test_weights_and_saving_are_unchanged(counts, tmp_path):
    model = sample()
    before = copy.deepcopy(model.state_dict())
    tokens = nv.optimize(model).generate(PROMPT, **GREEDY)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    attention = model.model.layers[0].self_attn
    q, k = attention.q_proj.weight_data, attention.k_proj.weight_data
    assert k.data_ptr() == q.data_ptr() + q.nbytes and q.untyped_storage().nbytes() == q.nbytes
    safetensors.torch.save_model(model, tmp_path / "plain.safetensors")
    model.save_pretrained(tmp_path / "own")
    nv.save_pretrained(model, tmp_path / "exported")
    others = [sample(tmp_path / name) for name in ("own", "exported")]
    for other in (*others, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.generate(PROMPT, **GREEDY), tokens)
    assert counts["captures"] == 3


def test_a_step_follows_changes_to_the_model(counts):
    model = nv.optimize(tiny("qwen2"))
    assert_agrees_with_forward(model)
    model.load_state_dict(tiny("qwen2").state_dict())
    assert_agrees_with_forward(model.to("cpu"))
    assert counts["captures"] == 1
    model.load_state_dict(tiny("qwen2").state_dict(), assign=True)
    assert_agrees_with_forward(model)
    model.model.layers[1].self_attn.scaling = 1.0
    assert_agrees_with_forward(model)
    assert counts["captures"] == 3


def test_moving_the_model_frees_its_steps(counts):
    model = nv.optimize(sample())
    model.generate(PROMPT, **GREEDY)
    held = weakref.ref(model.model.layers[0].self_attn.q_proj.weight_data)
    model.to("meta")
    gc.collect()
    assert held() is None


def test_adapters_can_be_switched(counts):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = nv.optimize(peft.get_peft_model(sample(), config).eval())
    adapted = assert_agrees_with_forward(model)
    with model.disable_adapter():
        assert not torch.allclose(assert_agrees_with_forward(model).logits[0], adapted.logits[0])
    assert counts["replays"] == 10


def test_a_second_thread_does_not_disturb_the_first(counts):
    model, results = nv.optimize(sample()), []

    def interrupt(tokens, scores):
        if tokens.shape[1] == 9:
            thread = threading.Thread(
                target=lambda: results.append(assert_agrees_with_forward(model, PROMPT + 1))
            )
            thread.start()
            thread.join()
        return scores

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_agrees_with_forward(model, logits_processor=[interrupt])
    assert len(results) == 1 and counts["replays"] == 5
    assert any("another call" in str(each.message) for each in caught)


def test_the_benchmark_s_check_can_fail(counts, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "decode.py"))
    measure, timed = benchmark["measure"], benchmark["seconds"]
    monkeypatch.setitem(measure.__wrapped__.__globals__, "DEVICE", torch.device("cpu"))
    monkeypatch.setitem(measure.__wrapped__.__globals__, "seconds", lambda work, *_: timed(work, 1))
    assert measure("nvfp4", "tiny", 2)["generate(), tokens/s"] > 0
    monkeypatch.setattr(fusion, "_activation", lambda node: "silu" in str(node) and "gelu")
    with pytest.raises(SystemExit, match="wrong"):
        measure("nvfp4", "tiny", 2)


def test_only_a_model_that_generates():
    with pytest.raises(TypeError, match="can generate, got Linear"):
        nv.optimize(torch.nn.Linear(16, 16))
