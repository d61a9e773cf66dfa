"""A QLoRA step's time and peak memory, beside those of LoRA on the same model in bf16.

The models have real widths, random weights and few layers. Their vocabulary is small, or the head
would outweigh those layers. A step is Trainer's with bf16=True and gradient checkpointing.
"""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime.device import required_gpu

SHARED = {"vocab_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32, "head_dim": 128}
DENSE = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
         "num_key_value_heads": 8}  # fmt: skip
EXPERTS = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768,
           "num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4}  # fmt: skip
CASES = [
    ("Llama 3 8B", DENSE, "all-linear"),
    ("Qwen3-30B-A3B", EXPERTS, "all-linear"),
    ("Qwen3-30B-A3B", EXPERTS, ["q_proj", "v_proj"]),
]
BATCH = (2, 2048)  # These are the counts of sequences and of tokens.
RANK = 16
ROUNDS = 5
REST_SECONDS = 0.05  # Each step starts from rest, since a GPU's clock falls under a long load.


def adapted(
    sizes: dict[str, Any], targets: str | list[str], is_quantized: bool, device: torch.device
) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHARED | sizes, use_cache=False)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if is_quantized:
        model = peft.prepare_model_for_kbit_training(nv.quantize_model(model, method="max"))
    else:
        model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=targets)).train()


def step_of(model: Any, tokens: torch.Tensor) -> Callable[[], float]:
    """Returns a function that trains for one step, and returns the milliseconds that it took."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step() -> float:
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # This also waits for all of the step's work.
            raise RuntimeError("the loss is not finite")
        return (time.perf_counter() - start) * 1e3

    return step


def compare(sizes: dict[str, Any], targets: str | list[str], device: torch.device) -> list[str]:
    tokens = torch.randint(SHARED["vocab_size"], BATCH, device=device)
    steps, peaks, counts = [], [], []
    for is_quantized in (False, True):
        gc.collect()  # Or an earlier model could be freed while this one is measured.
        others = torch.cuda.memory_allocated()
        model = adapted(sizes, targets, is_quantized, device)
        counts.append(model.get_nb_trainable_parameters()[0])
        steps.append(step := step_of(model, tokens))
        step()  # This loads the kernels, and makes the optimizer's state.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step()
        peaks.append((torch.cuda.max_memory_allocated() - others) / 2**30)
    rounds = [[step() for step in steps] for _ in range(ROUNDS)]
    floats, ours = map(statistics.median, zip(*rounds, strict=True))
    return [
        " and ".join(f"{count:,}" for count in dict.fromkeys(counts)),
        f"{floats:.1f}",
        f"{ours:.1f} ({ours / floats:.2f})",
        f"{peaks[0]:.2f}",
        f"{peaks[1]:.2f} ({peaks[1] / peaks[0]:.2f})",
    ]


def main() -> None:
    device = required_gpu()
    print(
        f"{torch.cuda.get_device_name(device)}, {SHARED['num_hidden_layers']} layers, "
        f"{BATCH[0]} x {BATCH[1]} tokens, rank {RANK}"
    )
    print("| Widths of | Targets | Trained | bf16, ms | NVFP4, ms | bf16, GiB | NVFP4, GiB |")
    for name, sizes, targets in CASES:
        label = targets if isinstance(targets, str) else ", ".join(targets)
        print("|", " | ".join([name, label, *compare(sizes, targets, device)]), "|", flush=True)


if __name__ == "__main__":
    main()
