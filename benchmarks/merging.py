"""Compares the loss that merge_adapters estimates with the loss on real text, for trained adapters.

The adapters learn to expect upper case. A loss is the square root of the merged model's divergence
from the adapted one, over that of the model without its adapter.
"""

import copy
import re

import peft
import texts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4_cutlass as nv
from nvfp4_cutlass.models import merge_loss

RUNS = [("all-linear", 2e-4), (["q_proj", "v_proj"], 3e-3)]  # target modules and learning rate
STOPS = (2, 10, 30)
LENGTH = 128


@torch.no_grad()
def divergence(adapted: torch.nn.Module, other: torch.nn.Module, tokens: torch.Tensor) -> float:
    p, q = (model(tokens).logits.log_softmax(-1) for model in (adapted, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def estimate(model: torch.nn.Module) -> str:
    """Returns the figure in the refusal, which is forced with a limit below zero."""
    merge_loss.MOST_LOSS = -1.0
    try:
        nv.merge_adapters(model)
    except ValueError as refusal:
        return re.search(r"outputs would be off by (\S+)", str(refusal))[1]
    raise AssertionError("the merge was not refused")


@torch.no_grad()
def weight_loss(adapted: torch.nn.Module, merged: torch.nn.Module) -> float:
    error = total = 0.0
    for name, layer in adapted.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            change = layer.get_delta_weight("default")
            wanted = layer.base_layer.weight + change
            error += float((merged.get_submodule(name).weight - wanted).square().sum())
            total += float(change.square().sum())
    return (error / total) ** 0.5


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(texts.MODEL)
    original = AutoModelForCausalLM.from_pretrained(texts.MODEL, dtype=torch.float32)
    quantized = nv.quantize_model(original)
    base = nv.dequantize_model(copy.deepcopy(quantized))  # It has the same values, and is faster.
    text = tokenizer.decode(texts.for_calibration(tokenizer).flatten()).upper()
    task = torch.tensor(tokenizer(text, verbose=False).input_ids[: 42 * LENGTH]).view(-1, LENGTH)
    licence = texts.for_evaluation(tokenizer, texts.LICENCE)[texts.LICENCE.name]
    print("Adapter | Steps | Estimate | On its task | On other text | In the weights")
    for modules, rate in RUNS:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=modules)
        adapted = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config))
        optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], rate)
        for step, tokens in enumerate(task[: max(STOPS)].split(1), 1):
            adapted(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step not in STOPS:
                continue
            model = peft.get_peft_model(copy.deepcopy(quantized), copy.deepcopy(config))
            peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(adapted))
            estimated = estimate(model)
            merged = nv.dequantize_model(nv.merge_adapters(model, allow_loss=True))
            losses = [
                (divergence(adapted, merged, unseen) / divergence(adapted, base, unseen)) ** 0.5
                for unseen in (task[-2:], licence[:, LENGTH : 2 * LENGTH])
            ]
            cells = [f"{loss:.0%}" for loss in (*losses, weight_loss(adapted, merged))]
            print(modules, step, estimated, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
