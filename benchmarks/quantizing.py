"""Times quantize_model on random weights in the shape of Llama-3.1-8B, by each method."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import nvfp4_cutlass as nv

SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def measure(layers: int, **keywords: object) -> str:
    with torch.device("cuda"):
        config = LlamaConfig(**SHAPE, num_hidden_layers=layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    floats = model.model.layers[-1].mlp.down_proj.weight.detach().float()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    nv.quantize_model(model, **keywords)
    torch.cuda.synchronize()
    seconds, extra = time.perf_counter() - start, torch.cuda.max_memory_allocated() - held
    error = model.model.layers[-1].mlp.down_proj.weight.dequantize() - floats
    return f"{seconds:>9.1f}{extra / 1e9:>18.1f}{error.norm() / floats.norm():>14.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--sequences", type=int, default=128, help="of 512 tokens, to calibrate")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    nv.quantize(torch.ones(16, 16, device="cuda"))  # builds the kernel
    batches = torch.randint(SHAPE["vocab_size"], (options.sequences, 512))
    print(torch.cuda.get_device_name())
    print(f"{'Method':<20}{'Seconds':>9}{'GB over the model':>18}{'Weight error':>14}")
    for label, keywords in (
        ("max", {"method": "max"}),
        ("search", {"method": "search"}),
        ("search, calibrated", {"method": "search", "calibration": batches}),
    ):
        print(f"{label:<20}{measure(options.layers, **keywords)}", flush=True)


if __name__ == "__main__":
    main()
