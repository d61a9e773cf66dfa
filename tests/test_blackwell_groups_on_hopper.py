"""The parts of Blackwell's grouped kernels that a Hopper GPU can run; see groups_on_hopper.cuh."""

import dataclasses
from pathlib import Path

import pytest
import torch
from oracle import poisoned, unit_weights
from test_experts import Case
from test_grouped import assert_grouped, ends_of, tokens

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats.matrix import Matrix
from nvfp4_cutlass.kernels import abi, block_scaled_grouped
from nvfp4_cutlass.kernels.call import Call, Epilogue, Groups, Projection
from nvfp4_cutlass.kernels.sm100_grouped import SM100_GROUPED
from nvfp4_cutlass.runtime import planner
from nvfp4_cutlass.runtime.kernel import Kernel
from nvfp4_cutlass.runtime.steps import plan_for
from nvfp4_cutlass.tuning import selection

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.hopper,
    pytest.mark.nvcc,
    pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning"),
]
# Empty groups, one of a single row, and one of several bands.
COUNTS = [0, 131, 1, 0, 1100, 64]


class OnHopper(Kernel):
    def spec(self, target):
        spec, own = super().spec(target), Path(__file__).with_name("groups_on_hopper.cuh")
        return dataclasses.replace(spec, source=own.read_text() + spec.source)


def on_hopper(entry, config):
    name = f"on_hopper-{entry.partition('<')[0].lower()}" + "-swapped" * config.swapped
    entry = "on_hopper::" + entry.format(int(config.swapped))
    return OnHopper(name, "common/abi.h", entry, abi.FusedArgs, True, 6)


@pytest.fixture(params=["1sm_128x64_swapped_grouped", "1sm_128x128_grouped"])
def config(request):
    return SM100_GROUPED.configs[request.param]


@pytest.fixture
def as_on_blackwell(cuda, config, monkeypatch):
    """Gives a function after which every product takes Blackwell's steps."""

    def switch():
        choice = selection.Choice(SM100_GROUPED.name, config.name)
        monkeypatch.setattr(selection, "usable", lambda *_: choice)
        monkeypatch.setattr(
            SM100_GROUPED, "_kernel", lambda *_: on_hopper("block_scaled<{}>", config)
        )
        monkeypatch.setattr(planner, "_plans", type(planner._plans)())

    return switch


@pytest.mark.parametrize("k", [96, 1088])
def test_the_set_up_kernel_describes_each_group(cuda, as_on_blackwell, layout, k):
    as_on_blackwell()
    a = tokens("nvfp4", sum(COUNTS) + 3, k, cuda, layout)
    b = unit_weights((len(COUNTS), 136, k), cuda, layout, by_row=True)
    bias = torch.randn(len(COUNTS), 136, device=cuda)
    result = nv.grouped_gemm(a.given, b.given, ends_of(COUNTS, cuda), bias=bias, alpha=0.5)
    assert_grouped(result, a.values, b.values, COUNTS, 0.5, bias)


@pytest.mark.parametrize("count", [2, 400])
def test_a_layer_gives_hopper_s_answer_and_sees_new_routing_in_a_graph(
    cuda, as_on_blackwell, count
):
    case = Case(cuda, layout="blocked", biases=True, activations="nvfp4")
    held, later = case.inputs(count), case.inputs(count)
    later[1][0, 1] = -1
    on_hopper_s_kernels = case.run(*later)
    as_on_blackwell()
    case.check(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = case.run(*held)
    for old, new in zip(held, later, strict=True):
        old.copy_(new)
    graph.replay()
    case.check(*later, result)
    assert (result - on_hopper_s_kernels).norm() < 2.0**-8 * result.norm()


@pytest.mark.parametrize("counts", [COUNTS, [0, 0], [300] * 40])
def test_cutlass_s_grouped_kernel_takes_our_arguments_and_epilogue(cuda, config, counts):
    """With a gate, so that each group is two of CUTLASS's."""
    groups, m, n, k = len(counts), sum(counts) + 3, 328, 200

    def operand(*shape):
        scale = torch.rand(shape[:2], device=cuda) + 0.5
        return Matrix(torch.randn(shape, device=cuda).bfloat16(), global_scale=scale)

    a = operand(1, m, k)
    sides = [
        Projection(operand(groups, n, k), torch.randn(groups, n, device=cuda), number)
        for number in (0.5, -2.0)
    ]
    out, groups = poisoned((2, m, n), torch.float32, cuda), Groups(ends_of(counts, cuda))
    call = Call(a, sides[0].weights, out, Epilogue(sides[0].bias, gate=sides[1]), 0.5, groups)
    kernel = on_hopper("Dense<{}>::run", config)
    plan_for(call, cuda, lambda steps, c: block_scaled_grouped.launch(steps, kernel, c, config))(
        call, None
    )
    assert out[1, -3:].isnan().all()
    out[1, -3:] = 0
    for result, side in zip(out, sides, strict=True):
        x, w = (each.data.double() * each.global_scale[..., None] for each in (a, side.weights))
        assert_grouped(result, x[0], w, counts, side.host_alpha, side.bias)
