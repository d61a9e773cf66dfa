"""Prompt lookup's speed over the plain fast step's, on a real model that copies its prompt."""

import argparse
import functools
import warnings

import texts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from wall_clock import DEVICE, seconds

import nvfp4_cutlass as nv

CANDIDATES, OPENING, PHRASE = 7, 16, 4


@torch.no_grad()
def measure(name: str, tokens: int) -> float:
    """The prompt is a passage, and then its opening words again."""
    # bfloat16's logits tie so often that two right runs could give different texts.
    dtype = torch.float16 if DEVICE.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
    model = nv.optimize(nv.quantize_model(model, method="search"))
    tokenizer = AutoTokenizer.from_pretrained(name)
    passage = texts.for_calibration(tokenizer)[:1, : OPENING + tokens].to(DEVICE)
    prompt = torch.cat((passage, passage[:, :OPENING]), 1)
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    plain = functools.partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), **options
    )
    lookup = functools.partial(plain, prompt_lookup_num_tokens=CANDIDATES)
    text = plain()[0]
    if not torch.equal(lookup()[0], text):
        raise SystemExit("Prompt lookup changed the text.")
    old, new = (part.unfold(0, PHRASE, 1) for part in text.split([prompt.shape[1], tokens]))
    copied = (new[:, None] == old).all(2).any(1).float().mean()
    slow, fast = (tokens / seconds(run) for run in (plain, lookup))
    print(f"{name} takes {copied:.0%} of its {PHRASE}-token phrases from the prompt.")
    print(f"{slow:.0f} tokens/s, and {fast:.0f} with prompt lookup: {fast / slow:.2f} times")
    return fast / slow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=texts.MODEL, help="a 16-bit model, which is quantized")
    options = parser.parse_args()
    if DEVICE.type != "cuda":
        parser.error("this benchmark needs an NVIDIA GPU")
    warnings.filterwarnings("error", "generate.. is not sped up")
    measure(options.model, 256)


if __name__ == "__main__":
    main()
