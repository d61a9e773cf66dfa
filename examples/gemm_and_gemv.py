"""Runs a GEMM and a GEMV, on a GPU if there is one, and checks both against float64."""

import torch

import nvfp4_cutlass as nv

device = "cuda" if torch.cuda.is_available() else "cpu"
print(f"Running on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
torch.manual_seed(0)
m, n, k = 128, 4096, 2048

weights = nv.quantize(torch.randn(n, k, device=device))
exact_weights = weights.dequantize(torch.float64)


def report(what: str, choice, result: torch.Tensor, exact: torch.Tensor) -> None:
    error = float((result - exact).abs().max() / exact.abs().max())
    print(f"{what}: backend {choice.backend} ({choice.config}), largest error {error:.1e}")
    if not error < 1e-4:
        raise SystemExit("The result is wrong.")


# NVFP4 x NVFP4
a = nv.quantize(torch.randn(m, k, device=device))
c = nv.gemm(a, weights, out_dtype=torch.float32)
exact = a.dequantize(torch.float64) @ exact_weights.T
report(f"GEMM {m}x{n}x{k}, NVFP4 x NVFP4", nv.explain(m, n, k), c, exact)

# NVFP4 x bf16
x = torch.randn(k, device=device, dtype=torch.bfloat16)
y = nv.gemv(weights, x, out_dtype=torch.float32)
choice = nv.explain(1, n, k, activations="bf16")
report(f"GEMV {n}x{k}, NVFP4 x bf16", choice, y, exact_weights @ x.double())

print("Both match float64.")
