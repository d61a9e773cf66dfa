"""What optimize cannot speed up still gives the plain model's result, and says why."""

import contextlib

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.generation import (
    GREEDY,
    PROMPT,
    assert_agrees_with_forward,
    assert_agrees_with_plain,
    sample,
    tiny,
)

transformers = pytest.importorskip("transformers")
from nvfp4_cutlass.generation import capture, steps  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:generate.. is not sped up")


def _with_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: None)


def _with_norm(function):
    class Norm(torch.nn.Module):
        forward = function

    def change(model):
        model.model.norm = norm = Norm().eval()
        norm.calls, norm.last = 0, torch.zeros(())

    return change


def _counting(self, x):
    self.calls += 1
    return x


def _remembering(self, x):
    self.last = x.mean()
    return x


def _with_own_attention(model):
    own = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("doubled", lambda *a, **k: (own(*a, **k)[0] * 2, None))
    model.config._attn_implementation = "doubled"


@pytest.mark.parametrize(
    ("change", "keywords", "reason"),
    [
        (None, {"num_beams": 2}, "only greedy search, sampling and assisted"),
        (None, {"use_cache": False}, "without a cache"),
        (None, {"cache_implementation": "static"}, "StaticCache"),
        (None, {"output_hidden_states": True}, "hidden states"),
        (lambda model: model.train(), {}, "training mode"),
        (_with_hook, {}, "model.norm has a hook"),
        (_with_norm(lambda self, x: x / x.abs().max().item()), {}, "waits for the GPU"),
        (_with_norm(lambda self, x: x if x.max() > 0 else -x), {}, "its Norm waits for the GPU"),
        (_with_norm(_counting), {}, "each step changes Norm.calls"),
        (_with_norm(_remembering), {}, "each step changes Norm.last"),
        (_with_own_attention, {}, "its attention, 'doubled', is not one of transformers' own"),
    ],
)
def test_what_cannot_be_sped_up_still_runs_and_says_why(counts, change, keywords, reason):
    model = tiny("llama", num_hidden_layers=1)
    if change:
        change(model)
    plain = model.generate(PROMPT, **GREEDY, **keywords)
    with pytest.warns(nv.PerformanceWarning, match=reason) as caught:
        assert torch.equal(nv.optimize(model).generate(PROMPT, **GREEDY, **keywords), plain)
    assert [w.category for w in caught].count(nv.PerformanceWarning) == 1
    assert counts["replays"] == 0


@pytest.mark.parametrize("is_read", [False, True])
def test_an_input_of_the_prompt_that_each_step_is_given_too(counts, is_read):
    class WithExtra(transformers.LlamaForCausalLM):
        def forward(self, input_ids, extra=None, **keywords):
            output = super().forward(input_ids, **keywords)
            output.logits = output.logits + (extra.sum() if is_read else 0)
            return output

    model = tiny("llama", num_hidden_layers=1)
    model.__class__ = WithExtra
    warns = pytest.warns(nv.PerformanceWarning, match="each step takes extra")
    for size in (3, 4):
        with warns if is_read else contextlib.nullcontext():
            assert_agrees_with_plain(nv.optimize(model), extra=torch.ones(2, size))
    assert counts["traces"] == 1 and counts["replays"] == (0 if is_read else 10)


def test_the_cpu_says_so():
    with pytest.warns(nv.PerformanceWarning, match="is on cpu, and not on one GPU"):
        assert_agrees_with_forward(nv.optimize(nv.optimize(sample())))


def test_attention_that_goes_around_the_interface_says_so(counts, monkeypatch):
    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    llama, own = transformers.models.llama.modeling_llama, transformers.AttentionInterface()["sdpa"]
    monkeypatch.setattr(llama.ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: own)
    with pytest.warns(
        nv.PerformanceWarning, match="does not use transformers' attention interface"
    ):
        assert_agrees_with_forward(model)
    with pytest.warns(nv.PerformanceWarning, match="attention interface"):
        assert_agrees_with_forward(model)
    assert counts["traces"] == 1 and not model.generate.__self__.steps.graphs


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_hook_on_all_modules_is_not_skipped(counts, kind):
    def hook(module, inputs, *output):
        return (*output, *inputs)[0] * 2 if module is model.model.layers[0].mlp else None

    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    assert_agrees_with_forward(model)
    register = getattr(torch.nn.modules.module, f"register_module_{kind}")
    with register(hook), pytest.warns(nv.PerformanceWarning, match="for all modules"):
        assert_agrees_with_forward(model)


def test_continuous_batching_says_so(monkeypatch):
    model = tiny("llama", num_hidden_layers=1)

    def stop(*args, **keywords):
        raise InterruptedError

    monkeypatch.setattr(type(model), "init_continuous_batching", stop)
    warns = pytest.warns(nv.PerformanceWarning, match="generate_batch")
    with warns, contextlib.suppress(InterruptedError):
        nv.optimize(model).generate_batch(PROMPT.tolist())


@pytest.mark.parametrize(
    ("owner", "name"),
    [(steps, "FixedCache"), (capture.Capturer, "warm_up"), (capture.Capturer, "capture")],
)
def test_running_out_of_memory_is_not_remembered(counts, monkeypatch, owner, name):
    def full(*_):
        raise torch.OutOfMemoryError

    model = nv.optimize(tiny("llama", num_hidden_layers=1))
    with monkeypatch.context() as patch, pytest.warns(nv.PerformanceWarning, match="no memory"):
        patch.setattr(owner, name, full)
        assert_agrees_with_forward(model)
    assert_agrees_with_forward(model)
    assert counts["replays"] == 5 and counts["traces"] == 1
