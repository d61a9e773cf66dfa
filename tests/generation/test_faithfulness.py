"""A captured step does what the plain model would, and disturbs nothing around it."""

import copy
import gc
import threading
import warnings

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.generation import (
    GREEDY,
    PROMPT,
    assert_agrees_with_forward,
    assert_agrees_with_plain,
    cache_in,
    left_padded,
    sample,
    tiny,
)

transformers = pytest.importorskip("transformers")
from nvfp4_cutlass.generation import capture, program  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:generate.. (is not sped up|runs layers)")
USER_HAS_A_GRAPH = capture.user_has_a_graph


def test_a_window_that_only_the_cache_applies(device, counts):
    model = nv.optimize(tiny("llama", device, sliding_window=8, num_hidden_layers=1))
    ours, plain = assert_agrees_with_plain(model, *left_padded(3, 11), max_new_tokens=22)
    assert counts["captures"] == 1 and counts["replays"] == 21
    if device.type == "cpu":
        (ours,), (plain,) = cache_in(ours).values(), cache_in(plain).values()
        torch.testing.assert_close(ours.layers[0].keys, plain.layers[0].keys)


def test_a_sliding_layer_holds_little_more_than_its_window(counts, monkeypatch):
    kinds = ["sliding_attention", "full_attention"]
    model = nv.optimize(tiny("gemma3_text", sliding_window=8, layer_types=kinds))
    assert_agrees_with_forward(model, torch.randint(1, 128, (1, 100)), max_new_tokens=2)
    kept = model.generate.__self__.steps.graphs
    assert [t.shape[2] for fixed in kept for t in fixed.tensors.values()] == [16, 16, 128, 128]
    monkeypatch.setattr(capture, "memory_of", lambda device: 16 * 30_000)
    assert_agrees_with_forward(model, torch.randint(1, 128, (1, 100)), max_new_tokens=2)
    assert not kept and counts["replays"] == 2


@pytest.mark.parametrize("attention", ["eager", None])
def test_a_soft_cap_applies_only_where_the_plain_attention_has_one(counts, attention):
    settings = {"attn_logit_softcapping": 0.5, "num_hidden_layers": 1}
    model = tiny("gemma2", attn_implementation=attention, **settings)
    assert_agrees_with_forward(nv.optimize(model))
    assert counts["replays"] == 5


@pytest.mark.parametrize("name", ["LlamaMLP.forward", "rotate_half"])
def test_code_that_is_patched_between_calls(counts, monkeypatch, name):
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    assert_agrees_with_forward(model)
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", lambda *a: a[-1] * 2)
    assert_agrees_with_forward(model)
    assert counts["replays"] == 10


def _addresses(model):
    return [tensor.data_ptr() for tensor in model.buffers()]


def test_weights_move_only_once(counts):
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    assert_agrees_with_forward(model)
    before, held = _addresses(model), model.state_dict()
    model.model.layers[0].self_attn.scaling = 1.0
    assert_agrees_with_forward(model)
    assert counts["traces"] == 2 and _addresses(model) == before and held


def test_weights_do_not_move_from_under_a_state_dict(counts):
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    before, held = _addresses(model), model.state_dict()
    with pytest.warns(nv.PerformanceWarning, match="as in a state dict"):
        assert_agrees_with_forward(model)
    assert counts["replays"] == 5 and _addresses(model) == before and held


def test_optimize_fuses_once_the_state_dict_is_gone(counts):
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    before, held = _addresses(model), model.state_dict()
    with pytest.warns(nv.PerformanceWarning, match=r"optimize\(\) again"):
        assert_agrees_with_forward(model)
    del held
    for _ in range(2):
        assert_agrees_with_forward(nv.optimize(model))
    assert _addresses(model) != before and counts["traces"] == 2


def test_weights_do_not_move_once_the_collector_is_frozen(counts):
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    before = _addresses(model)
    gc.freeze()
    with pytest.warns(nv.PerformanceWarning, match=r"gc\.freeze"):
        assert_agrees_with_forward(model)
    assert _addresses(model) == before


def test_a_model_that_was_loaded_in_inference_mode(device, counts):
    with torch.inference_mode():
        model = nv.optimize(sample(device=device))
        assert_agrees_with_forward(model)
    assert_agrees_with_forward(model)
    assert counts["replays"] == 10


def test_weights_do_not_move_while_the_user_has_a_graph(counts, monkeypatch):
    monkeypatch.setattr(capture, "user_has_a_graph", USER_HAS_A_GRAPH)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    model, graph = nv.optimize(tiny("llama", num_hidden_layers=1)), torch.cuda.CUDAGraph()
    before = _addresses(model)
    with pytest.warns(nv.PerformanceWarning, match="another CUDA graph"):
        assert_agrees_with_forward(model)
    assert counts["replays"] == 5 and _addresses(model) == before
    del graph
    assert not capture.user_has_a_graph()


def test_a_dead_graph_in_a_cycle_holds_no_weights(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    graph = torch.cuda.CUDAGraph()
    graph.owner = graph
    assert capture.user_has_a_graph()
    del graph
    assert not capture.user_has_a_graph()


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_that_the_user_captured_earlier_stays_right(cuda, counts):
    model, graph = nv.optimize(sample(device=cuda)), torch.cuda.CUDAGraph()
    layer = model.model.layers[0].self_attn.k_proj
    x = torch.randn(1, layer.in_features, device=cuda, dtype=model.dtype)
    expected = layer(x)
    with torch.cuda.graph(graph):
        result = layer(x)
    with pytest.warns(nv.PerformanceWarning, match="another CUDA graph"):
        assert_agrees_with_forward(model)
    graph.replay()
    assert torch.equal(result, expected)


def test_two_models_start_in_two_threads(device, counts, monkeypatch):
    own_trace, inside, crowds = program.trace, [], []

    def trace(*args):
        inside.append(None)
        traced = own_trace(*args)
        crowds.append(len(inside))
        inside.pop()
        return traced

    def run(model):
        together.wait()
        results.append(model.generate(PROMPT.to(device), **GREEDY))

    monkeypatch.setattr(program, "trace", trace)
    first, results, together = tiny("llama", device, num_hidden_layers=1), [], threading.Barrier(2)
    models = first, copy.deepcopy(first)
    threads = [threading.Thread(target=run, args=[nv.optimize(model)]) for model in models]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nv.PerformanceWarning)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [str(each.message) for each in caught if "generate()" in str(each.message)] == []
    assert crowds == [1, 1] and counts["replays"] == 10 and torch.equal(*results)
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2


@pytest.mark.gpu
def test_another_thread_can_sample_during_a_capture(cuda):
    ones, drawn = torch.ones(8, device=cuda), []

    def run():
        thread = threading.Thread(target=lambda: drawn.append(torch.multinomial(ones, 4)))
        thread.start()
        thread.join()
        return ones + 1

    capturer = capture.Capturer(ones.device)
    torch.manual_seed(0)
    capturer.warm_up(run)
    torch.manual_seed(0)
    assert (capturer.capture(run)() == 2).all()
    assert len(drawn) == 2 and torch.equal(*drawn)


@pytest.mark.gpu
def test_rebuilding_a_step_leaks_nothing(cuda, counts):
    model, used = nv.optimize(sample(device=cuda)), []
    for _ in range(4):
        model.generate.__self__.steps.graphs.clear()
        assert_agrees_with_forward(model, *left_padded(3, 9))
        gc.collect()
        used.append(torch.cuda.memory_allocated())
    assert counts["captures"] == 4 and used[-1] <= used[1]
