"""Checks a real llm-compressor checkpoint: its text, and its perplexity against float32.

If the folder does not exist, the model is quantized into it, which needs llmcompressor.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4_cutlass as nv

SEQUENCES, LENGTH = 8, 512
TOLERANCE = 0.01
QUESTION = "What is the capital of France?"
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def make_checkpoint(name: str, folder: Path) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(name)
    recipe = QuantizationModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)


def decoded_model(name: str, folder: Path) -> torch.nn.Module:
    """The checkpoint in float32, decoded without the library under test."""
    stored = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key in stored:
            parameter.copy_(stored[key])
            continue
        packed = stored[f"{key}_packed"].long()
        codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(1)
        scales = stored[f"{key}_scale"].float() / stored[f"{key}_global_scale"]
        values = torch.cat([MAGNITUDES, -MAGNITUDES])[codes]
        parameter.copy_(values * scales.repeat_interleave(16, dim=1))
    return model


@torch.no_grad()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    rows = tokens.to(model.device).split(1)
    return math.exp(sum(model(row, labels=row).loss.item() for row in rows) / len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the NVFP4 checkpoint")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if not options.folder.exists():
        make_checkpoint(options.model, options.folder)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    tokens = tokenizer(text, truncation=True, max_length=SEQUENCES * LENGTH, return_tensors="pt")
    tokens = tokens.input_ids.view(SEQUENCES, LENGTH)

    model = nv.from_pretrained(options.folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt.to(model.device), max_new_tokens=24, do_sample=False)
    answer = tokenizer.decode(reply[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    print(f"{QUESTION}\n{answer}")

    ours = perplexity(model, tokens)
    expected = perplexity(decoded_model(options.model, options.folder).to(model.device), tokens)
    print(f"Perplexity on {SEQUENCES} x {LENGTH} tokens of Python's help topics, on {model.device}")
    print(f"  decoded to float32: {expected:.3f}")
    print(f"  NVFP4 with {model.dtype} activations: {ours:.3f} ({ours / expected - 1:+.2%})")
    if not abs(ours / expected - 1) <= TOLERANCE:
        raise SystemExit(f"They differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
