"""Tokens per second of generate(), with random weights of a real model's shapes: bf16 and NVFP4.

Both models go through nv.optimize. The embedding, the head and any router stay in bf16.
--more also times sampling, new batch sizes, a cache that grows, and prompt lookup. --summary runs
every shape, and prints the main figures as one table.
"""

import argparse
import functools
import gc
import warnings
from collections.abc import Iterator

import prompt_lookup
import texts
import torch
from model_shapes import SHAPES, config_of
from transformers import AutoModelForCausalLM, LogitsProcessor
from wall_clock import DEVICE, seconds

import nvfp4_cutlass as nv

CONTEXT, CHECKED_TOKENS = 128, 16


def build(kind: str, shape: str, layers: int | None = None) -> torch.nn.Module:
    """Fills one layer after another, so that a quantized model never has to fit in bf16."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(shape, layers), dtype=torch.bfloat16)
    body = model.model
    for part in (body.embed_tokens, body.rotary_emb, body.norm, model.lm_head, *body.layers):
        part.to_empty(device=DEVICE).apply(body._init_weights)
        if kind == "nvfp4" and part in body.layers:
            nv.quantize_model(part, method="max")
    body.embed_tokens.weight.normal_()  # Smaller ones make the model amplify rounding.
    return model.eval()


def disagreement(model: torch.nn.Module, prompt: torch.Tensor) -> float:
    """Returns how far generate()'s logits are from one plain call's, for the median token."""
    options = {"return_dict_in_generate": True, "output_logits": True}
    out = model.generate(prompt, max_new_tokens=CHECKED_TOKENS, **options)
    whole = model(out.sequences[:, :-1], logits_to_keep=CHECKED_TOKENS).logits[0].float()
    return float(((torch.cat(out.logits) - whole).norm(dim=1) / whole.norm(dim=1)).median())


def step_seconds(model: torch.nn.Module) -> float:
    """Times the graph alone, at the length where the last generate() ended."""
    ((graph,),) = (each.values() for each in model.generate.__self__.steps.graphs.values())
    return seconds(lambda: [graph.replay() for _ in range(32)]) / 32


def bytes_per_token(model: torch.nn.Module) -> float:
    """Returns the bytes of the weights that one token reads."""
    config, total = model.config, 0.0
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            total += tensor.nbytes * config.num_experts_per_tok / config.num_experts
        elif "embed_tokens" not in name:
            total += tensor.nbytes
    return total


def bandwidth() -> float:
    """Returns the GPU's peak bytes per second. Its memory moves data twice in each clock."""
    gpu = torch.cuda.get_device_properties(DEVICE)
    return 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8


def stall_seconds(model: torch.nn.Module, prompt: torch.Tensor, **options: int) -> float:
    """Returns how much longer the first generate() of its kind takes than the second."""
    first, second = (
        seconds(lambda: model.generate(prompt, max_new_tokens=2, **options), 1) for _ in range(2)
    )
    return first - second


class CopyThePrompt(LogitsProcessor):
    """Makes a model repeat its prompt, which random weights would not.

    transformers inspects a processor at each call, which takes far longer for a plain function.
    """

    def __call__(self, text: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.scatter(1, text[:, -CONTEXT, None], 1e4)


def lookup_speed(model: torch.nn.Module, prompt: torch.Tensor, tokens: int) -> float:
    """Returns prompt lookup's speed over the plain fast step's, if every candidate is right."""

    def timed(**options: int) -> float:
        options |= {"max_new_tokens": tokens}
        return seconds(
            lambda: model.generate(prompt, logits_processor=[CopyThePrompt()], **options)
        )

    return timed() / timed(prompt_lookup_num_tokens=prompt_lookup.CANDIDATES)


def more_figures(
    model: torch.nn.Module, prompt: torch.Tensor, tokens: int
) -> Iterator[tuple[str, float]]:
    greedy, sampled = (
        seconds(functools.partial(model.generate, prompt, max_new_tokens=tokens, **options))
        for options in ({}, {"do_sample": True, "temperature": 0.7, "top_p": 0.9})
    )
    yield "sampling, over greedy", greedy / sampled
    yield "a larger cache, s", stall_seconds(model, prompt, max_cache_len=16384)
    yield "the first batch above 1, s", stall_seconds(model, prompt.repeat(2, 1))
    yield "a further batch size, s", stall_seconds(model, prompt.repeat(7, 1))
    if "linear_attention" not in (getattr(model.config, "layer_types", None) or ()):
        yield "prompt lookup, over greedy", lookup_speed(model, prompt, tokens)


@torch.no_grad()
def measure(
    kind: str, shape: str, tokens: int, more: bool = False, layers: int | None = None
) -> dict[str, float]:
    gc.collect()  # The last model must go first.
    model = build(kind, shape, layers)
    prompt = torch.randint(model.config.vocab_size, (1, CONTEXT), device=DEVICE)
    # The plain model differs from itself by rounding, which sets the scale.
    allowed = 2 * max(disagreement(model, prompt), torch.finfo(torch.bfloat16).eps / 2)
    plain = 32 / seconds(lambda: model.generate(prompt, max_new_tokens=32))
    start_up = seconds(lambda: nv.optimize(model).generate(prompt, max_new_tokens=2), 1)
    error = disagreement(model, prompt)
    print(f"{kind:>6}  the logits differ by {error:.4f}; {allowed:.4f} is allowed", flush=True)
    if not error < allowed:
        raise SystemExit("The optimized model is wrong.")
    figures = {}

    def report(what: str, value: float) -> None:
        figures[what] = value
        print(f"{kind:>6}  {what:<28}{value:10.2f}", flush=True)

    rate = tokens / seconds(lambda: model.generate(prompt, max_new_tokens=tokens))
    report("generate(), tokens/s", rate)
    if DEVICE.type == "cuda":
        report("share of what reads allow", rate * bytes_per_token(model) / bandwidth())
    report("the step alone, tokens/s", 1 / step_seconds(model))
    report("without optimize, tokens/s", plain)
    report("optimize to second token, s", start_up)
    report("weights, MB", sum(t.nbytes for t in (*model.parameters(), *model.buffers())) / 1e6)
    for what, value in more_figures(model, prompt, tokens) if more else ():
        report(what, value)
    return figures


def print_summary(tokens: int, layers: int | None) -> None:
    def figures(shape: str, kind: str = "nvfp4", more: bool = False) -> dict[str, float]:
        print(shape, flush=True)
        return measure(kind, shape, tokens, more, layers)

    rate, llama = "generate(), tokens/s", figures("llama-8b", more=True)
    ours, bf16 = (figures("qwen3.5-35b-a3b", kind)[rate] for kind in ("nvfp4", "bf16"))
    hybrid = figures("qwen3.5-9b", more=True)
    rows = {
        "Llama-3.1-8B, tokens/s": llama[rate],
        "With temperature and top-p, over greedy": llama["sampling, over greedy"],
        "Qwen3-30B-A3B, tokens/s": figures("qwen3-30b-a3b")[rate],
        "Qwen3.5-9B, over what its reads allow": hybrid["share of what reads allow"],
        "Qwen3.5-35B-A3B, over bf16": ours / bf16,
        "A new batch size, s": max(
            x[what] for x in (llama, hybrid) for what in x if "batch" in what
        ),
        "A cache that outgrows its room, s": max(x["a larger cache, s"] for x in (llama, hybrid)),
        "Prompt lookup that always hits, over greedy": llama["prompt lookup, over greedy"],
        "Prompt lookup on a real model, over greedy": prompt_lookup.measure(texts.MODEL, tokens),
    }
    print("", *(f"{what:<46}{value:8.2f}" for what, value in rows.items()), sep="\n")
    print("serving.py --shape qwen3-30b-a3b compares the plug-in with stock vLLM.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bf16", "nvfp4"], help="run one of the two models")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--tokens", type=int, default=256, help="to generate in each timed run")
    parser.add_argument("--more", action="store_true", help="time more than greedy decoding")
    parser.add_argument("--layers", type=int, help="fewer than the real model's, to save memory")
    parser.add_argument("--summary", action="store_true", help="run every shape")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be 2 or more")
    if DEVICE.type != "cuda":
        parser.error("this benchmark needs an NVIDIA GPU")
    warnings.filterwarnings("error", "generate.. is not sped up")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if options.summary:
        print_summary(options.tokens, options.layers)
        return

    print(options.shape, flush=True)
    results = {}
    for kind in [options.only] if options.only else ["nvfp4", "bf16"]:
        results[kind] = measure(kind, options.shape, options.tokens, options.more, options.layers)
    if not options.only:
        for what, value in results["nvfp4"].items():
            print(f"{'ratio':>6}  {what:<28}{value / results['bf16'][what]:10.3f}")


if __name__ == "__main__":
    main()
