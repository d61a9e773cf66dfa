"""Tokens per second of a Llama-3.1-8B-shaped model with random weights: bf16 against NVFP4.

Both models are transformers' own and are driven alike. The embedding and lm_head stay in bf16.
The decoder layer is compiled once for all its copies, and a whole step is one CUDA graph.
"""

import argparse
import fcntl
import inspect
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel

import nvfp4_cutlass as nv

SHAPES = {
    "8b": dict(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8,
    ),
    "tiny": dict(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=2,
    ),
}  # fmt: skip
CONTEXT = 128
# transformers renamed this argument.
CACHE = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build(kind: str, shape: str, layers: int | None) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    with DEVICE:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    model.generation_config.eos_token_id = None
    return nv.quantize_model(model) if kind == "nvfp4" else model


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])


class Projections(torch.nn.Module):
    """Several layers with one input as one launch. The first part computes for all."""

    def __init__(self, layers: list[torch.nn.Linear]) -> None:
        super().__init__()
        self.sizes, self.outputs = [layer.out_features for layer in layers], []
        if isinstance(layers[0], nv.NVFP4Linear):
            self.fused = nv.NVFP4Linear.fuse(layers)
        else:
            self.fused = torch.nn.Linear(layers[0].in_features, sum(self.sizes), False, "meta")
            self.fused.weight = torch.nn.Parameter(torch.cat([each.weight for each in layers]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.outputs:
            self.outputs = list(self.fused(x).split(self.sizes, dim=-1))
        return self.outputs.pop(0)


def fuse_projections(model: torch.nn.Module) -> None:
    for layer in model.model.layers:
        for parent, names in (
            (layer.self_attn, ("q_proj", "k_proj", "v_proj")),
            (layer.mlp, ("gate_proj", "up_proj")),
        ):
            projections = Projections([getattr(parent, name) for name in names])
            for name in names:
                setattr(parent, name, projections)


class LayerCache:
    """One layer's static cache. transformers' own would have each layer compiled anew."""

    def __init__(self, prefilled: object, length: int, position: torch.Tensor) -> None:
        room = (0, 0, 0, length - CONTEXT)
        self.keys = torch.nn.functional.pad(prefilled.keys, room).contiguous()
        self.values = torch.nn.functional.pad(prefilled.values, room).contiguous()
        self.position = position

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple:
        self.keys.index_copy_(2, self.position, keys)
        self.values.index_copy_(2, self.position, values)
        return self.keys, self.values


class Decoder:
    """Greedy decoding whose state stays on the device, so that a step can be replayed."""

    def __init__(self, model: torch.nn.Module, prompt: torch.Tensor, tokens: int) -> None:
        self.model, length = model, CONTEXT + tokens
        prefill = model(prompt, logits_to_keep=1)
        self.first_token = prefill.logits.argmax(-1)
        self.token = self.first_token.clone()
        self.position = torch.tensor([CONTEXT], device=DEVICE)
        self.slots = torch.arange(length, device=DEVICE)
        past = getattr(prefill, CACHE)
        self.caches = [LayerCache(layer, length, self.position) for layer in past.layers]
        self.eager_layers = []  # each one's input and output in the model's own first step
        hooks = [
            layer.register_forward_hook(lambda _, args, y: self.eager_layers.append((args[0], y)))
            for layer in model.model.layers
        ]
        self.eager_logits = model(self.token, **{CACHE: past}).logits
        for hook in hooks:
            hook.remove()
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0  # unused by LayerCache, but compiled code checks it
        self.stages = [
            torch.compile(stage, fullgraph=True, dynamic=False)
            for stage in (self.embed, self.run_layer, self.pick)
        ]

    def embed(self) -> tuple:
        hidden = self.model.model.embed_tokens(self.token)
        mask = torch.where(self.slots <= self.position, 0, -torch.inf).to(hidden.dtype)
        rotation = self.model.model.rotary_emb(hidden, self.position[None])
        return hidden, mask.view(1, 1, 1, -1), rotation

    @staticmethod
    def run_layer(layer, cache, hidden, mask, rotation) -> torch.Tensor:
        return layer(hidden, attention_mask=mask, position_embeddings=rotation, **{CACHE: cache})

    def pick(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.model.lm_head(self.model.model.norm(hidden))
        self.token.copy_(logits.argmax(-1))
        self.position.add_(1)
        return logits

    def step(self) -> torch.Tensor:
        embed, run_layer, pick = self.stages
        hidden, mask, rotation = embed()
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            hidden = run_layer(layer, cache, hidden, mask, rotation)
        return pick(hidden)

    def rewind(self) -> None:
        self.token.copy_(self.first_token)
        self.position.fill_(CONTEXT)

    def largest_error(self) -> float:
        """Of any compiled stage, on the eager model's input to it.

        Compiled code rounds to bf16 in other places, and a whole step would amplify that.
        """
        embed, run_layer, pick = self.stages
        hidden, mask, rotation = embed()
        pairs = [(hidden, self.eager_layers[0][0])]
        layers = zip(self.model.model.layers, self.caches, self.eager_layers, strict=True)
        for layer, cache, (x, y) in layers:
            pairs.append((run_layer(layer, cache, x, mask, rotation), y))
        pairs.append((pick(y), self.eager_logits))
        self.rewind()
        errors = [(ours - eager).float().norm() / eager.float().norm() for ours, eager in pairs]
        return float(torch.stack(errors).max())

    def compiled_step(self) -> Callable[[], object]:
        """Compiles, checks, and on a GPU captures."""
        error = self.largest_error()
        print(f"compiled against eager stages: relative error {error:.1e} at most", flush=True)
        if not error < 2.0**-6:  # four roundings to bf16
            raise SystemExit("The compiled step is wrong.")
        if DEVICE.type != "cuda":
            return self.step
        expected, graph = self.step(), torch.cuda.CUDAGraph()
        self.rewind()
        with torch.cuda.graph(graph):
            logits = self.step()
        graph.replay()
        if not torch.equal(logits, expected):
            raise SystemExit("The captured step is wrong.")
        return graph.replay


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def generate_rate(model: torch.nn.Module, prompt: torch.Tensor, tokens: int) -> float:
    def run(count: int) -> None:
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False)

    # The difference leaves out the prefill.
    return tokens / (seconds(lambda: run(tokens + 1)) - seconds(lambda: run(1)))


def host_microseconds(layer: torch.nn.Linear) -> float:
    """Of an eager call at M=1. The batches are too short to fill the launch queue and wait."""
    x = torch.randn(1, 1, layer.in_features, device=DEVICE, dtype=torch.bfloat16)
    times = []
    for _ in range(15):
        synchronize()
        start = time.perf_counter()
        for _ in range(50):
            layer(x)
        times.append((time.perf_counter() - start) / 50 * 1e6)
    return statistics.median(times)


@torch.no_grad()
def measure(kind: str, options: argparse.Namespace) -> dict[str, float]:
    # Processes may compile together, but take turns on the GPU.
    with open(Path(tempfile.gettempdir()) / "nvfp4-decode.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        model = build(kind, options.shape, options.layers)
        size = weight_bytes(model)
        if options.fuse:
            fuse_projections(model)
        prompt = torch.randint(model.config.vocab_size, (1, CONTEXT), device=DEVICE)
        decoder = Decoder(model, prompt, options.tokens)
        step = decoder.compiled_step()

        def decode() -> None:
            decoder.rewind()
            for _ in range(options.tokens):
                step()

        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        compiled_rate = options.tokens / seconds(decode)
        for index, layer in enumerate(model.model.layers):
            layer.self_attn.layer_idx = index
        return {
            "compiled tokens/s": compiled_rate,
            "generate() tokens/s": generate_rate(model, prompt, min(options.tokens, 32)),
            "weights, MB": size / 1e6,
            "host us per layer call": host_microseconds(model.model.layers[0].self_attn.o_proj),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bf16", "nvfp4"], help="run one of the two models")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--layers", type=int, help="fewer decoder layers than the shape has")
    parser.add_argument("--tokens", type=int, default=128, help="to decode in each timed run")
    parser.add_argument("--fuse", action="store_true", help="q, k, v and gate, up; in both models")
    options = parser.parse_args()
    if options.tokens < 1 or (options.layers is not None and options.layers < 1):
        parser.error("--tokens and --layers must be 1 or more")
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU, without CUDA graphs"
    print(f"{name}, torch {torch.__version__}, {json.dumps(vars(options))}", flush=True)

    results = {}
    for kind in [options.only] if options.only else ["bf16", "nvfp4"]:
        torch.compiler.reset()
        results[kind] = measure(kind, options)
        for what, value in results[kind].items():
            print(f"{kind:>6}  {what:<24}{value:10.2f}", flush=True)
    if not options.only:
        for what, value in results["nvfp4"].items():
            print(f"{'ratio':>6}  {what:<24}{value / results['bf16'][what]:10.3f}")


if __name__ == "__main__":
    main()
