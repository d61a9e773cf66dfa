"""A call is planned once, and a repeat runs the same steps on its own tensors."""

import gc
import random
import weakref

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime import planner
from nvfp4_cutlass.runtime.placeholders import address_of
from nvfp4_cutlass.runtime.steps import Steps
from tests.support.oracle import assert_product, filled, random_operand, values_of

MODERATE = (0x28, 0x40)


class Counted(type(planner._plans)):
    """Notes whether each lookup was a hit."""

    def __init__(self):
        super().__init__()
        self.hits = []

    def get(self, key):
        self.hits.append(key in self)
        return super().get(key)


@pytest.fixture
def counted(monkeypatch):
    def install():
        monkeypatch.setattr(planner, "_plans", Counted())
        return planner._plans.hits

    return install


@pytest.mark.parametrize("input_scale", [None, 2.0**-9])
@pytest.mark.parametrize(
    ("arch", "m", "families"),
    [
        (90, 1, ["quantize", "gemv"]),
        (90, 100, ["quantize", "sm90"]),
        (100, 100, ["quantize", "sm100"]),
        (80, 200, ["quantize", "dequantize", "sm80"]),
    ],
)
@torch.no_grad()
def test_a_w4a4_layer_s_repeat_call_is_one_lookup(pretend, counted, arch, m, families, input_scale):
    gpu, cases = pretend(arch), []
    if input_scale and m == 1:  # gemv then quantizes for itself
        families = families[1:]
    elif not input_scale:
        families = ["gate_and_quantize", *families[1:]]
    for _ in range(3):
        weight = random_operand("nvfp4", (48, 256), "cpu", "linear", 0.3, MODERATE)
        layer = nv.NVFP4Linear(
            weight.given, torch.randn(48), activations="nvfp4", input_scale=input_scale
        )
        x = torch.randn(m, 256).bfloat16()
        scale = (
            torch.full((m,), input_scale) if input_scale else x.abs().amax(1).float() * (1 / 2688)
        )
        t = nv.quantize(x, scale)
        cases.append(
            (
                layer,
                x,
                values_of(t.data, t.scales.view(torch.uint8)) * scale[:, None],
                weight.values,
            )
        )
    hits = counted()
    for layer, x, seen, weights in cases:
        gpu.launches.clear()
        assert_product(layer(x), seen, weights, bias=layer.bias)
        assert [name.partition("-")[0] for name in gpu.launches] == families
    assert hits == [False, True, True]


def test_reformatting_and_multiplying_are_one_lookup(pretend, counted):
    gpu, hits = pretend(100), counted()
    for alpha in (1.0, -3.0):
        a, b = (random_operand("nvfp4", (rows, 128), "cpu") for rows in (20, 48))
        assert_product(nv.gemm(a.given, b.given, alpha=alpha), a.values, b.values, alpha)
    assert hits == [False, True]
    assert [name.partition("-")[0] for name in gpu.launches] == [
        "scale_layout",
        "scale_layout",
        "sm100",
    ] * 2


def test_a_plan_made_for_one_tensor_twice_serves_two(route):
    a, b = (random_operand("nvfp4", (16, 64), route.device) for _ in range(2))
    route.gemm(a.given, a.given)
    assert_product(route.gemm(a.given, b.given), a.values, b.values)


def test_conversions_repeat_with_their_own_numbers(pretend, counted):
    x = torch.randn(2, 130, 80)
    expected = [nv.quantize(x * scale, scale, layout="blocked") for scale in (0.5, 2.0)]
    values = [t.dequantize() for t in expected]
    pretend(90)
    hits = counted()
    for scale, wanted, wanted_values in zip((0.5, 2.0), expected, values, strict=True):
        t = nv.quantize(x * scale, scale).to_layout("blocked")
        assert torch.equal(t.scales.view(torch.uint8), wanted.scales.view(torch.uint8))
        assert torch.equal(t.to_layout("linear").dequantize(), wanted_values)
    assert hits == [False] * 4 + [True] * 4
    assert nv.quantize(x).global_scale == x.abs().max() / 2688  # not the plan of a given scale


def test_a_copy_warns_on_every_call(pretend):
    pretend(90)
    for _ in range(2):
        with pytest.warns(nv.PerformanceWarning, match="activations are copied"):
            assert (nv.gemm(torch.ones(64, 4).half().T, filled((8, 64), "cpu")) == 64).all()


def test_a_full_cache_evicts_its_oldest_plans(counted, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_PLANS", 3)
    hits, weights = counted(), filled((8, 16), "cpu")
    for m in (1, 2, 3, 4, 2, 3, 4, 1):
        nv.gemm(torch.ones(m, 16), weights)
    assert hits == [False] * 4 + [True] * 3 + [False]
    assert len(planner._plans) == 3


def test_a_plan_keeps_no_tensor(route):
    x, weights = filled((3, 64), route.device), filled((16, 64), route.device)
    out = torch.empty(3, 16, device=route.device)
    planner.forget_plans()
    route.gemm(x, weights, out=out)
    alive = [weakref.ref(t.untyped_storage()) for t in (x.data, weights.scales, out)]
    del x, weights, out
    gc.collect()
    assert planner._plans and not any(reference() is not None for reference in alive)


def test_a_copy_that_is_no_step_is_caught():
    (view,) = Steps(torch.device("cpu"), [torch.ones(4, 4)]).inputs
    assert address_of(view[1:, 2:]) - address_of(view) == 24
    with pytest.raises(AssertionError, match="Steps must make every copy"):
        address_of(view.T.contiguous())


@pytest.mark.parametrize("seed", range(20))
def test_scratch_is_shared_only_between_buffers_that_are_not_in_use_together(seed):
    chance, steps = random.Random(seed), Steps(torch.device("cpu"), [torch.ones(1)])
    live, seen, arena, peak = {}, [], [], 0

    def check(buffer, mark):
        seen.append(bool((buffer == mark).all()) and buffer.data_ptr() % 16 == 0)
        arena.append(buffer.untyped_storage().nbytes())

    for mark in range(60):
        dtype = chance.choice([torch.uint8, torch.float16, torch.float32])
        live[mark] = steps.scratch((chance.randint(1, 2000),), dtype)
        steps.in_torch(torch.Tensor.fill_, live[mark], mark)
        peak = max(peak, sum(buffer.nbytes + 512 for buffer in live.values()))
        for done in chance.sample(list(live), chance.randint(len(live) > 5, len(live) // 2)):
            steps.in_torch(check, live.pop(done), done)
    steps.plan(steps.inputs[0]).run_on([torch.ones(1)])
    assert len(seen) > 50 and all(seen)
    assert max(arena) <= 2 * peak
