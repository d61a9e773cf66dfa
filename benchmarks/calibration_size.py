"""Shows how much calibration the input scales of a W4A4 model need.

quantize_model refuses the smallest amounts, so this sets each layer's scale itself.
"""

import contextlib
import copy

import texts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4_cutlass as nv

COUNTS = (1, 8, 32, 128, 512, 4096)
REPEATED = ("a ", "The quick brown fox jumps over the lazy dog, and 12 cafés close at 9.\n")


def token_maxima(
    model: torch.nn.Module, names: list[str], sequences: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Returns, for each layer, the largest magnitude in each token's input."""
    found = {name: [] for name in names}
    with contextlib.ExitStack() as undo:
        for name, own in found.items():
            hook = model.get_submodule(name).register_forward_pre_hook(
                lambda _, args, own=own: own.append(args[0].abs().amax(-1).flatten())
            )
            undo.enter_context(hook)
        for sequence in sequences.split(1):
            model.base_model(sequence)
    return {name: torch.cat(own) for name, own in found.items()}


@torch.no_grad()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(texts.MODEL)
    original = AutoModelForCausalLM.from_pretrained(texts.MODEL, dtype=torch.float32)
    sets = texts.for_evaluation(tokenizer, texts.LICENCE)
    unseen = torch.cat([tokens[:1, :256] for tokens in sets.values()])
    wanted = original(unseen).logits.log_softmax(-1)
    model = nv.quantize_model(copy.deepcopy(original), method="max", activations="nvfp4")
    names = [name for name, layer in model.named_modules() if isinstance(layer, nv.NVFP4Linear)]

    def report(label: str, maxima: dict[str, torch.Tensor], count: int | None = None) -> None:
        for name, values in maxima.items():
            model.get_submodule(name).input_scale = values[:count].max().view(1) / (6 * 448)
        got = model(unseen).logits.log_softmax(-1)
        print(f"{label}: KL {(wanted.exp() * (wanted - got)).sum(-1).mean():.3f}", flush=True)

    report("A scale for each row", {})
    maxima = token_maxima(original, names, texts.for_calibration(tokenizer)[:8])
    for count in COUNTS:
        report(f"{count} tokens", maxima, count)
    for text in REPEATED:
        ids = tokenizer(text * texts.LENGTH, verbose=False).input_ids[: texts.LENGTH]
        report(f"{text!r}, repeated", token_maxima(original, names, torch.tensor([ids])))


if __name__ == "__main__":
    main()
