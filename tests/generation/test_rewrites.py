"""What is restated to suit any batch size still computes the same."""

import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

pytest.importorskip("transformers")
from nvfp4_cutlass.generation.rewrites import Rewrites
from nvfp4_cutlass.generation.trace import Sized, Symbols
from nvfp4_cutlass.generation.views import restate_views


def test_a_write_of_some_columns():
    ends = (None, -20, -3, 0, 2, 7, 20)
    for columns in itertools.starmap(slice, itertools.product(ends, ends, (None, 1, 3))):
        want = torch.randn(2, 3, 8)
        got, value = want.clone(), torch.randn_like(want[1, :, columns])
        want[1][..., columns] = value
        with Rewrites():
            got[1][..., columns] = value
        assert torch.equal(got, want), columns


def gated_norm(x, gate):
    x, gate = x.view(-1, 8).double(), gate.view(-1, 8)
    return (x * x.pow(2).mean(-1, keepdim=True).rsqrt() * gate.sigmoid()).view(-1, 32)


def broadcast(x, gate):
    return x.expand(2, -1, -1).unsqueeze(2).double()


def written_after_its_broadcast(x, gate):
    own = x.clone()
    view = own.expand(2, -1, -1).unsqueeze(2)
    own.add_(gate)
    return view.double()


@pytest.mark.parametrize(
    ("function", "is_restated"),
    [
        (gated_norm, True),
        (broadcast, True),
        (written_after_its_broadcast, False),
        (lambda x, gate: x.view(-1, 8).exp(), False),
        (lambda x, gate: x.view(-1, 8).mean(0, keepdim=True).view(-1), False),
        (lambda x, gate: x.view(-1, 8).mean(-1).view(-1, 4), False),
        (lambda x, gate: (x.view(-1, 8) * gate[:, :8].repeat(4, 1)).view(-1, 32), False),
    ],
)
def test_restated_views(function, is_restated):
    def inputs(batch):
        return torch.randn(batch, 32), torch.randn(batch, 32)

    symbols = Symbols({"batch": 3})
    stand_ins = [symbols.stand_in(Sized(x, ("batch",))) for x in inputs(3)]
    traced = make_fx(function, tracing_mode="symbolic")(*stand_ins)
    before = traced.code
    restate_views(traced.graph)
    traced.recompile()
    assert (traced.code != before) == is_restated
    for given in map(inputs, (1, 5)):
        assert torch.equal(traced(*given), function(*given))
