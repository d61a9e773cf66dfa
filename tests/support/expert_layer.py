"""A random expert layer, and its result by a float64 loop over each token's experts."""

import torch

import nvfp4_cutlass as nv
from tests.support.oracle import activated, unit_weights, values_of


class Case:
    """Each expert's gate, up and down have global scales of their own."""

    def __init__(
        self, device, experts=6, hidden=192, inner=128, layout="linear", biases=False, **options
    ):
        self.device, self.experts, self.hidden, self.options = device, experts, hidden, options
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        self.sides = {
            name: unit_weights((experts, *s), device, layout) for name, s in shapes.items()
        }
        self.biases = {
            f"{name}_bias": torch.randn(experts, rows, device=device)
            for name, (rows, _) in shapes.items()
            if biases
        }

    def without_gate(self):
        self.sides["gate"] = None
        self.biases.pop("gate_bias", None)
        return self

    def inputs(self, tokens, top_k=3, dtype=torch.bfloat16):
        ids = torch.rand(tokens, self.experts, device=self.device).topk(top_k).indices
        x = torch.randn(tokens, self.hidden, device=self.device).to(dtype)
        return x, ids, torch.rand(tokens, top_k, device=self.device) + 0.5

    @property
    def weights(self):
        return [side and side.given for side in self.sides.values()]

    def run(self, x, ids, shares, **keywords):
        return nv.moe(x, *self.weights, ids, shares, **self.biases, **self.options, **keywords)

    def layer(self):
        return nv.NVFP4Experts(*self.weights, **self.biases, **self.options)

    def rounded(self, rows, nudge=0.0):
        """As a product's input, after each value's size has grown by this share of a usual one."""
        if self.options.get("activations") != "nvfp4":
            return rows
        scale, sizes = rows.abs().amax(1).float() * (1 / 2688), rows.abs().double()
        nudged = rows + nudge * rows.sign() * (sizes + sizes.mean(1, keepdim=True))
        packed = nv.quantize(nudged.float(), scale)
        return values_of(packed.data, packed.scales.view(torch.uint8)) * scale[:, None]

    def product(self, name, expert, rows):
        rows = self.rounded(rows)
        bias = self.biases[f"{name}_bias"][expert] if self.biases else 0
        return rows.double() @ self.sides[name].values[expert].T + bias

    def exact(self, x, ids, shares):
        """Also sets `ties`: what the codes that float32's error could tip would add to a token."""
        total, activation = torch.zeros_like(x).double(), self.options.get("activation", "silu")
        self.ties = total.new_zeros(len(x))
        for expert in set(ids.flatten().tolist()) & set(range(self.experts)):
            tokens, slots = (ids == expert).nonzero().T
            first = [self.product(n, expert, x[tokens]) for n in ("gate", "up") if self.sides[n]]
            inner = activated(activation, *first)
            rows = self.product("down", expert, inner)
            tipped = (
                (self.rounded(inner, 2.0**-17) - self.rounded(inner, -(2.0**-17))).abs().detach()
            )
            sizes = tipped @ self.sides["down"].values[expert].norm(dim=0)
            self.ties.index_add_(0, tokens, sizes * shares[tokens, slots].detach().abs())
            total = total.index_add(0, tokens, rows * shares[tokens, slots, None].double())
        return total

    def check(self, x, ids, shares, result=None):
        """Three roundings leave each token within 0.4 of its type's epsilon."""
        result, exact = (
            self.run(x, ids, shares) if result is None else result,
            self.exact(x, ids, shares),
        )
        assert result.shape == x.shape and result.dtype == x.dtype
        assert (self.ties > 0).sum() <= 1 + len(x) / 4
        allowed = torch.finfo(x.dtype).eps * exact.norm(dim=1) + self.ties
        assert ((result - exact).norm(dim=1) <= allowed).all()
