"""Makes llm-compressor's NVFP4A16 checkpoint, with our calibration text, for perplexity.py."""

import argparse
from pathlib import Path

import texts
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=texts.MODEL)
    parser.add_argument("--gptq", action="store_true")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer, data = AutoTokenizer.from_pretrained(options.model), None
    if options.gptq:
        rows = [{"input_ids": row} for row in texts.for_calibration(tokenizer)]
        data = torch.utils.data.DataLoader(rows)
    modifier = GPTQModifier if options.gptq else QuantizationModifier
    recipe = modifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data)
    model.save_pretrained(options.folder, save_compressed=True)


if __name__ == "__main__":
    main()
