"""Makes an image with a pipeline whose transformer comes from one 4-bit file.

python examples/text_to_image.py flux1-dev-nvfp4.safetensors black-forest-labs/FLUX.1-dev "A fox"
"""

import argparse

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel

import nvfp4_cutlass as nv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="of ComfyUI, ModelOpt or Black Forest Labs")
parser.add_argument("pipeline", help="a folder or a name on the Hub, for all but the transformer")
parser.add_argument("prompt")
parser.add_argument("--steps", type=int, default=28)
parser.add_argument("--out", default="image.png")
arguments = parser.parse_args()

nv.register_diffusers()
transformer = FluxTransformer2DModel.from_single_file(
    arguments.file, config=arguments.pipeline, subfolder="transformer", dtype=torch.bfloat16
)
pipe = FluxPipeline.from_pretrained(
    arguments.pipeline, transformer=transformer, dtype=torch.bfloat16
)
if torch.cuda.is_available():
    pipe.enable_model_cpu_offload()
pipe(arguments.prompt, num_inference_steps=arguments.steps).images[0].save(arguments.out)
print(f"Written to {arguments.out}")
