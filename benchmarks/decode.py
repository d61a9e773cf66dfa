"""Tokens per second of generate(), with random weights of a real model's shapes: bf16 and NVFP4.

Both models go through nv.optimize. The embedding, the head and any router stay in bf16.
"""

import argparse
import gc
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import nvfp4_cutlass as nv

SHAPES = {
    "llama-8b": dict(
        model_type="llama", vocab_size=128256, hidden_size=4096, intermediate_size=14336,
        num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8,
    ),
    "qwen3-30b-a3b": dict(
        model_type="qwen3_moe", vocab_size=151936, hidden_size=2048, moe_intermediate_size=768,
        num_experts=128, num_experts_per_tok=8, norm_topk_prob=True, num_hidden_layers=48,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128,
    ),
    "tiny": dict(
        model_type="llama", vocab_size=256, hidden_size=64, intermediate_size=128,
        num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1,
    ),
}  # fmt: skip
CONTEXT, CHECKED_TOKENS = 128, 16
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build(kind: str, shape: str) -> torch.nn.Module:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape], eos_token_id=None)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.normal_()  # smaller ones make the model amplify rounding
    if kind == "nvfp4":
        for layer in model.model.layers:  # one by one, so that both copies need not fit
            nv.quantize_model(layer, method="max")
    return model.eval()


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def disagreement(model: torch.nn.Module, prompt: torch.Tensor) -> float:
    """Returns how far generate()'s logits are from one plain call's, for the median token."""
    options = {"return_dict_in_generate": True, "output_logits": True}
    out = model.generate(prompt, max_new_tokens=CHECKED_TOKENS, **options)
    whole = model(out.sequences[:, :-1], logits_to_keep=CHECKED_TOKENS).logits[0].float()
    return float(((torch.cat(out.logits) - whole).norm(dim=1) / whole.norm(dim=1)).median())


def step_seconds(model: torch.nn.Module) -> float:
    """Times the graph alone, at the length where the last generate() ended."""
    (graph,) = model.generate.__self__.graphs.values()
    return seconds(lambda: [graph.replay() for _ in range(32)]) / 32


@torch.no_grad()
def measure(kind: str, shape: str, tokens: int) -> dict[str, float]:
    model = build(kind, shape)
    prompt = torch.randint(model.config.vocab_size, (1, CONTEXT), device=DEVICE)
    # The plain model differs from itself by rounding, which sets the scale.
    allowed = 2 * max(disagreement(model, prompt), torch.finfo(torch.bfloat16).eps / 2)
    plain = 32 / seconds(lambda: model.generate(prompt, max_new_tokens=32))
    start_up = seconds(lambda: nv.optimize(model).generate(prompt, max_new_tokens=2), 1)
    error = disagreement(model, prompt)
    print(f"{kind:>6}  the logits differ by {error:.4f}; {allowed:.4f} is allowed", flush=True)
    if not error < allowed:
        raise SystemExit("The optimized model is wrong.")
    return {
        "generate(), tokens/s": tokens
        / seconds(lambda: model.generate(prompt, max_new_tokens=tokens)),
        "the step alone, tokens/s": 1 / step_seconds(model),
        "without optimize, tokens/s": plain,
        "optimize to second token, s": start_up,
        "weights, MB": sum(t.nbytes for t in (*model.parameters(), *model.buffers())) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bf16", "nvfp4"], help="run one of the two models")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--tokens", type=int, default=256, help="to generate in each timed run")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be 2 or more")
    if DEVICE.type != "cuda":
        parser.error("this benchmark needs an NVIDIA GPU")
    warnings.filterwarnings("error", "generate.. is not sped up")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.shape}", flush=True)

    results = {}
    for kind in [options.only] if options.only else ["nvfp4", "bf16"]:
        results[kind] = measure(kind, options.shape, options.tokens)
        gc.collect()
        for what, value in results[kind].items():
            print(f"{kind:>6}  {what:<28}{value:10.2f}", flush=True)
    if not options.only:
        for what, value in results["nvfp4"].items():
            print(f"{'ratio':>6}  {what:<28}{value / results['bf16'][what]:10.3f}")


if __name__ == "__main__":
    main()
