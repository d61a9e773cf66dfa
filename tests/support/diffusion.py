"""Tiny diffusion models and pipelines of diffusers' own classes, and their decoded twins."""

import copy
import functools

import diffusers
import torch

import nvfp4_cutlass as nv
from tests.support.oracle import values_of

FAMILIES = ["flux", "wan", "sd3", "qwen"]
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_MODELS = {
    "flux": ("FluxTransformer2DModel", dict(
        in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=32,
        pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
    )),
    "flux2": ("Flux2Transformer2DModel", dict(
        in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=32,
        timestep_guidance_channels=32, axes_dims_rope=(4, 4, 4, 4), guidance_embeds=False,
    )),
    "wan": ("WanTransformer3DModel", dict(
        in_channels=4, out_channels=3, text_dim=32, freq_dim=32, ffn_dim=48, num_layers=1,
        rope_max_seq_len=32,
    )),
    "sd3": ("SD3Transformer2DModel", dict(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, joint_attention_dim=32,
        caption_projection_dim=32, pooled_projection_dim=32, pos_embed_max_size=8,
    )),
    "qwen": ("QwenImageTransformer2DModel", dict(
        in_channels=16, out_channels=4, num_layers=1, joint_attention_dim=32,
        axes_dims_rope=(4, 4, 8),
    )),
}  # fmt: skip


def dtype_on(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def float_model(family, **changes):
    """Its matrices are large enough that each layer matters to the output."""
    name, sizes = _MODELS[family]
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**_HEADS | sizes | changes).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
            if module.out_features > 2 * module.in_features and module.bias is not None:
                module.bias.normal_()  # This opens the blocks' gates.
    return model


def placed(model, device):
    """Returns the model as from_pretrained would, which keeps some of Wan's in float32."""
    kept = set(model._keep_in_fp32_modules or ())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and not kept.intersection(name.split(".")):
            tensor.data = tensor.data.to(dtype_on(device))
    return model.to(device)


def quantized_with_twin(family, device, **changes):
    """Returns a quantized model, and a float one with its weights as the oracle decodes them."""
    twin = placed(float_model(family, **changes), device)
    model = nv.quantize_model(copy.deepcopy(twin), method="max")
    for name, layer in model.named_modules():
        if isinstance(layer, nv.NVFP4Linear):
            state = layer.state_dict()
            values = values_of(state["weight_data"], state["weight_scales"])
            twin.get_submodule(name).weight.copy_(values * state["weight_global_scale"])
    return model, twin


def _random(device, dtype, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def inputs_for(model, device=None, dtype=None):
    device, kind = device or model.device, type(model).__name__
    random = functools.partial(_random, device, dtype or model.dtype)
    given = {"encoder_hidden_states": random(1, 6, 32), "timestep": random(1).abs()}
    if kind.startswith("Flux"):
        axes = len(model.config.axes_dims_rope)
        given |= {"img_ids": random(16, axes), "txt_ids": random(6, axes)}
    if "pooled_projection_dim" in model.config:
        given["pooled_projections"] = random(1, 32)
    if kind.startswith("Qwen"):
        given["img_shapes"] = [(1, 4, 4)]
    shape = {"Wan": (1, 4, 2, 4, 4), "SD3": (1, 4, 8, 8)}.get(kind[:3], (1, 16, 16))
    return given | {"hidden_states": random(*shape)}


@torch.no_grad()
def output_of(model, device=None):
    return model(**inputs_for(model, device), return_dict=False)[0]


def error_of(result, expected):
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def assert_same(result, expected):
    """In bf16 the twin's weights are rounded, and both models round every activation."""
    assert error_of(result, expected) < (1e-5 if expected.dtype == torch.float32 else 0.025)


def pipeline_of(family, transformer):
    """It has no text encoder, and stops at the latents."""
    parts = {"transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    absent = {
        "flux": ("FluxPipeline", ["", "_2"]),
        "wan": ("WanPipeline", [""]),
        "sd3": ("StableDiffusion3Pipeline", ["", "_2", "_3"]),
        "qwen": ("QwenImagePipeline", [""]),
    }
    name, suffixes = absent[family]
    parts |= {part + each: None for part in ("text_encoder", "tokenizer") for each in suffixes}
    pipeline = getattr(diffusers, name)(vae=None, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def latents_of(pipeline, device):
    """Returns how far two steps move the latents, which is the model's own contribution."""
    model = pipeline.transformer
    given = inputs_for(model, device, dtype_on(device))
    start = given["hidden_states"]
    keywords = {"prompt_embeds": given["encoder_hidden_states"], "height": 64, "width": 64}
    if "pooled_projections" in given:
        keywords["pooled_prompt_embeds"] = given["pooled_projections"]
    if isinstance(pipeline, diffusers.QwenImagePipeline):
        keywords |= {"true_cfg_scale": 1.0}
    else:
        keywords |= {"guidance_scale": 1.0}
    if isinstance(pipeline, diffusers.WanPipeline):
        keywords |= {"height": 32, "width": 32, "num_frames": 5}
    end = pipeline(**keywords, latents=start, num_inference_steps=2, output_type="latent")
    return (end.to_tuple()[0] - start).to(start.dtype)


def lora_for(model, seed):
    """Returns a LoRA of every Linear in the blocks, with the keys that pipelines read."""
    generator, state = torch.Generator().manual_seed(seed), {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "blocks." in name:
            for part, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4))):
                values = torch.randn(shape, generator=generator) * 0.15
                state[f"transformer.{name}.lora_{part}.weight"] = values
    return state
