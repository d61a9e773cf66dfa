"""Generates text from an NVFP4 checkpoint, with its weights kept in 4 bits.

python examples/generate.py FOLDER_OR_HUB_NAME "The capital of France is"
"""

import argparse

from transformers import AutoTokenizer

import nvfp4_cutlass as nv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("prompt")
parser.add_argument("--tokenizer", help="where to find one, if the checkpoint has none")
parser.add_argument("--tokens", type=int, default=32, help="how many to generate at most")
options = parser.parse_args()

model = nv.optimize(nv.from_pretrained(options.checkpoint))
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer or options.checkpoint)
inputs = tokenizer(options.prompt, return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
print(tokenizer.decode(output[0], skip_special_tokens=True))
