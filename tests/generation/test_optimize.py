"""optimize. On the CPU, a step is traced, fused and split as on a GPU, and then run as it is."""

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
from tests.support.paths import MODELS, ROOT

transformers = pytest.importorskip("transformers")
from nvfp4_cutlass.generation import cache, decode_graph, fusion, hooks, segments  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:generate.. is not sped up")
PROMPT = torch.tensor([[5, 9, 33, 71, 20, 8]])
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}

GEMMA_WITH_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 16,
}


@pytest.fixture
def counts(monkeypatch, request):
    """Of captures, replays and compiled segments."""
    counts, on_gpu = Counter(), request.node.get_closest_marker("gpu")
    capture, compile_segment = decode_graph._captured, segments._compile

    def captured(run, device):
        counts["captures"] += 1
        run = capture(run, device) if on_gpu else run
        return lambda: counts.update(["replays"]) or run()

    def compiled(segment):
        counts["segments"] += 1
        return compile_segment(segment) if on_gpu else segment

    monkeypatch.setattr(decode_graph, "_captured", captured)
    monkeypatch.setattr(segments, "_compile", compiled)
    if not on_gpu:
        monkeypatch.setattr(segments, "_compiled", {})
        monkeypatch.setattr(hooks, "_is_gpu", lambda device: True)
        monkeypatch.setattr(cache, "_USUAL_TOKENS", 32)
    return counts


def sample(name="llama-ct-nvfp4a16", device="cpu", **keywords):
    dtype = torch.float32 if str(device) == "cpu" else torch.bfloat16
    return nv.from_pretrained(MODELS / name, device=device, dtype=dtype, **keywords)


def tiny(kind, **settings):
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        kind, **(sizes | tokens | settings), initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    return nv.quantize_model(model)


def assert_agrees_with_forward(model, prompt=PROMPT, mask=None, **keywords):
    """The logits of generate() against those of one plain call on all of its tokens."""
    prompt = prompt.to(model.device)
    mask = torch.ones_like(prompt) if mask is None else mask.to(model.device)
    out = model.generate(prompt, attention_mask=mask, **(GREEDY | WITH_LOGITS | keywords))
    ours, tokens = torch.stack(out.logits, 1), out.sequences[:, :-1]
    mask = torch.nn.functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        plain = model(tokens, attention_mask=mask, position_ids=positions).logits
    plain = plain[:, prompt.shape[1] - 1 :].float()
    assert (ours - plain).norm() / plain.norm() < (1e-5 if model.dtype == torch.float32 else 0.02)
    return out


def launches(model):
    """How often each kind of product is in the last step."""
    *_, last = model.generate.__self__.graphs.values()
    targets = (getattr(node.target, "__name__", "") for node in last._kept[0].graph.nodes)
    found = Counter(name.strip("_").removesuffix(".default") for name in targets)
    names = ("linear", "fp8_linear", "gated", "with_residual", "moe", "attend")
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


def test_nvfp4_activations_are_still_quantized(counts):
    model = sample("llama-ct-nvfp4", activations="nvfp4")
    plain = model.generate(PROMPT, **GREEDY, **WITH_LOGITS)
    ours = nv.optimize(model).generate(PROMPT, **GREEDY, **WITH_LOGITS)
    torch.testing.assert_close(ours.logits, plain.logits, rtol=1e-4, atol=1e-4)
    assert counts["replays"] == 5


def test_a_router_sorts_in_place_of_topk(counts):
    model = nv.optimize(sample("qwen3moe-ct-nvfp4"))
    assert_agrees_with_forward(model)
    code = "".join(key[0] for key in segments._compiled)
    assert "top_by_sorting" in code and "topk" not in code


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


@pytest.mark.parametrize("window", [None, 5])
def test_the_cache_grows(counts, window):
    model = nv.optimize(tiny("mistral", sliding_window=window))
    assert_agrees_with_forward(model, torch.randint(1, 128, (1, 30)))
    assert counts["captures"] == 2 and counts["replays"] == 5


def test_max_cache_len_makes_room_ahead(counts):
    model = nv.optimize(sample())
    assert_agrees_with_forward(model, torch.randint(1, 128, (1, 30)), max_cache_len=40)
    assert counts["captures"] == 1


def test_sampling_stopping_and_streaming_are_as_before(counts):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def run(**keywords):
        torch.manual_seed(1)
        options, streamer = GREEDY | {"do_sample": True, "repetition_penalty": 1.3}, Streamer()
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


def _with_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: None)


def _with_a_wait(model):
    class Waiting(torch.nn.Module):
        def forward(self, x):
            return x / x.abs().max().item()

    model.model.norm = Waiting().eval()


def _with_a_branch(model):
    model.model.rotary_emb.rope_type = model.config.rope_parameters["rope_type"] = "dynamic"


@pytest.mark.parametrize(
    ("change", "keywords", "reason"),
    [
        (None, {"num_beams": 2}, "only greedy search and sampling"),
        (None, {"prompt_lookup_num_tokens": 2}, "only greedy search and sampling"),
        (None, {"use_cache": False}, "without a cache"),
        (None, {"cache_implementation": "static"}, "StaticCache"),
        (None, {"output_hidden_states": True}, "hidden states"),
        (lambda model: model.train(), {}, "training mode"),
        (_with_hook, {}, "model.norm has a hook"),
        (_with_a_wait, {}, "waits for the GPU"),
        (_with_a_branch, {}, "waits for the GPU"),
    ],
)
def test_what_cannot_be_sped_up_still_runs_and_says_why(counts, change, keywords, reason):
    model = sample()
    if change:
        change(model)
    plain = model.generate(PROMPT, **GREEDY, **keywords)
    with pytest.warns(nv.PerformanceWarning, match=reason) as caught:
        assert torch.equal(nv.optimize(model).generate(PROMPT, **GREEDY, **keywords), plain)
    assert [w.category for w in caught].count(nv.PerformanceWarning) == 1
    assert counts["replays"] == 0


def test_the_cpu_says_so():
    with pytest.warns(nv.PerformanceWarning, match="is on cpu, and not on one GPU"):
        assert_agrees_with_forward(nv.optimize(nv.optimize(sample())))


def test_an_unknown_architecture_says_so(counts):
    with pytest.warns(nv.PerformanceWarning, match="StableLmForCausalLM is not a decoder with"):
        assert_agrees_with_forward(nv.optimize(tiny("stablelm")))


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
    measure = runpy.run_path(str(ROOT / "benchmarks" / "decode.py"))["measure"]
    monkeypatch.setitem(measure.__wrapped__.__globals__, "DEVICE", torch.device("cpu"))
    assert measure("nvfp4", "tiny", 2)["generate(), tokens/s"] > 0
    monkeypatch.setattr(fusion, "_activation", lambda node: "silu" in str(node) and "gelu")
    with pytest.raises(SystemExit, match="wrong"):
        measure("nvfp4", "tiny", 2)


def test_only_a_model_that_generates():
    with pytest.raises(TypeError, match="can generate, got Linear"):
        nv.optimize(torch.nn.Linear(16, 16))
