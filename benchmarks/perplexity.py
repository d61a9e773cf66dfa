"""What each way of quantizing costs, against the 16-bit model, on text that calibration never saw.

A CPU computes in float32, so that only quantizing makes a difference; a GPU in bfloat16.
"""

import argparse
import copy
from pathlib import Path

import texts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4_cutlass as nv


def log_probabilities(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Runs a sequence at a time, to save memory."""
    rows = tokens.to(model.device).split(1)
    return torch.cat([model(row).logits.float().log_softmax(-1) for row in rows])


def weight_error(model: torch.nn.Module, original: torch.nn.Module) -> float:
    """The mean squared error of the quantized weights, over their mean square."""
    error = total = 0.0
    for name, layer in model.named_modules():
        if isinstance(layer, nv.NVFP4Linear):
            wanted = original.get_submodule(name).weight.float()
            error += float((layer.weight.dequantize() - wanted).square().sum())
            total += float(wanted.square().sum())
    return error / total if total else 0.0


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", type=Path, help="of the same model, to compare")
    parser.add_argument("--model", default=texts.MODEL)
    parser.add_argument("--text", type=Path, default=texts.LICENCE, help="besides Python's help")
    parser.add_argument("--only-checkpoints", action="store_true")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    sets = texts.for_evaluation(tokenizer, options.text)
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    expected = {name: log_probabilities(original, tokens) for name, tokens in sets.items()}

    def report(label: str, model: torch.nn.Module) -> None:
        perplexities, divergences = [], []
        for name, tokens in sets.items():
            wanted = expected[name]
            got = wanted if model is original else log_probabilities(model, tokens)
            chosen = got[:, :-1].gather(-1, tokens[:, 1:, None].to(device))
            perplexities.append(f"{(-chosen.mean()).exp():.2f}")
            divergences.append((wanted.exp() * (wanted - got)).sum(-1).flatten())
        kl = [f"{each.mean():.3f}" for each in (*divergences, torch.cat(divergences))]
        print("", label, *perplexities, *kl, f"{weight_error(model, original):.4f}", "", sep=" | ")

    columns = [f"{kind}, {name}" for kind in ("Perplexity", "KL") for name in sets]
    print("", "Model", *columns, "KL, both", "Weight MSE", "", sep=" | ")
    report("16-bit", original)
    ways = {
        "max": {"method": "max"},
        "search": {"method": "search"},
        "search, calibrated": {"method": "search", "calibration": texts.for_calibration(tokenizer)},
    }
    for label, keywords in {} if options.only_checkpoints else ways.items():
        model = nv.quantize_model(copy.deepcopy(original), **keywords)
        report(f"{label}, W4A16", model)
        for layer in model.modules():
            if isinstance(layer, nv.NVFP4Linear):
                layer.activations = "nvfp4"
        report(f"{label}, W4A4", model)
    for folder in options.checkpoints:
        model = nv.from_pretrained(folder, device=device, dtype=dtype, activations="checkpoint")
        report(folder.name, model)


if __name__ == "__main__":
    main()
