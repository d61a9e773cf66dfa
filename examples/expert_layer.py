"""Runs a mixture-of-experts layer, on a GPU if there is one, and checks it against float64."""

import torch

import nvfp4_cutlass as nv

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
tokens, experts, top_k, hidden, inner = 24, 16, 4, 512, 256


def random_experts(rows: int, columns: int) -> nv.NVFP4Tensor:
    """[E, rows, columns], with a global scale for each expert."""
    weights = torch.randn(experts, rows, columns, device=device) / columns**0.5
    return nv.stack([nv.quantize(each) for each in weights])


gate, up = random_experts(inner, hidden), random_experts(inner, hidden)
down = random_experts(hidden, inner)
layer = nv.NVFP4Experts(gate, up, down, activation="silu")

x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
router_logits, ids = torch.randn(tokens, experts, device=device).topk(top_k)
shares = router_logits.softmax(-1)
y = layer(x, ids, shares)

exact_gate, exact_up, exact_down = (w.dequantize(torch.float64) for w in (gate, up, down))
by_gate, by_up = (torch.einsum("th,tkih->tki", x.double(), w[ids]) for w in (exact_gate, exact_up))
activated = torch.nn.functional.silu(by_gate) * by_up * shares[..., None]
exact = torch.einsum("tki,tkhi->th", activated, exact_down[ids])

error = float((y - exact).norm() / exact.norm())
print(f"{layer}\nRelative error {error:.1e}")
if not error < 0.01:  # three roundings to bf16
    raise SystemExit("The result is wrong.")
print(f"y {list(y.shape)} matches float64.")
