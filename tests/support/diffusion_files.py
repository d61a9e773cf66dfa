"""Single files as ComfyUI, ModelOpt and Black Forest Labs lay them out, with the floats meant."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.support.oracle import block
from tests.support.producers import encode

_FLUX = [
    (r"^x_embedder", "img_in"), (r"^context_embedder", "txt_in"),
    (r"^time\w+\.timestep_embedder", "time_in"), (r"^time\w+\.text_embedder", "vector_in"),
    (r"linear_1", "in_layer"), (r"linear_2", "out_layer"),
    (r"^norm_out.linear", "final_layer.adaLN_modulation.1"), (r"^proj_out", "final_layer.linear"),
    (r"(modulation\w*)\.linear", r"\1.lin"),
    (r"^single_transformer_blocks", "single_blocks"), (r"^transformer_blocks", "double_blocks"),
    (r"^(single.*)\.attn.norm_q.weight", r"\1.norm.query_norm.scale"),
    (r"^(single.*)\.attn.norm_k.weight", r"\1.norm.key_norm.scale"),
    (r"^(single.*)\.(attn.to_qkv_mlp_proj|attn.to_[qkv]|proj_mlp)\.", r"\1.linear1."),
    (r"^(single.*)\.(attn.to_out|proj_out)", r"\1.linear2"), (r"norm\.linear", "modulation.lin"),
    (r"norm1.linear", "img_mod.lin"), (r"norm1_context.linear", "txt_mod.lin"),
    (r"\.attn.to_[qkv]", ".img_attn.qkv"), (r"\.attn.add_[qkv]_proj", ".txt_attn.qkv"),
    (r"\.attn.to_out.0", ".img_attn.proj"), (r"\.attn.to_add_out", ".txt_attn.proj"),
    (r"\.attn.norm_added", ".txt_attn.norm"), (r"\.attn.norm", ".img_attn.norm"),
    (r"norm_q.weight", "norm.query_norm.scale"), (r"norm_k.weight", "norm.key_norm.scale"),
    (r"\.ff\.", ".img_mlp."), (r"\.ff_context\.", ".txt_mlp."),
    (r"net.0.proj|linear_in", "0"), (r"net.2|linear_out", "2"),
]  # fmt: skip
# Layers that get one name here are packed into one tensor.
_ORIGINAL_NAMES = {
    "flux": _FLUX,
    "flux2": _FLUX,
    "qwen": [],
    "wan": [
        (r".*time_embedder.linear_1", "time_embedding.0"),
        (r".*time_embedder.linear_2", "time_embedding.2"),
        (r".*text_embedder.linear_1", "text_embedding.0"),
        (r".*text_embedder.linear_2", "text_embedding.2"), (r".*time_proj", "time_projection.1"),
        (r"attn1", "self_attn"), (r"attn2", "cross_attn"), (r"to_out.0", "o"), (r"to_(.)", r"\1"),
        (r"^scale_shift_table", "head.modulation"), (r"scale_shift_table", "modulation"),
        (r"proj_out", "head.head"), (r"net.0.proj", "0"), (r"net.2", "2"), (r"norm2", "norm3"),
    ],
    "sd3": [
        (r"pos_embed.pos_embed", "pos_embed"), (r"pos_embed.proj", "x_embedder.proj"),
        (r".*timestep_embedder", "t_embedder"), (r".*\.text_embedder", "y_embedder"),
        (r"linear_1", "mlp.0"), (r"linear_2", "mlp.2"), (r"transformer_blocks", "joint_blocks"),
        (r"attn.to_[qkv]", "x_block.attn.qkv"), (r"attn.add_._proj", "context_block.attn.qkv"),
        (r"attn.to_out.0", "x_block.attn.proj"), (r"attn.to_add_out", "context_block.attn.proj"),
        (r"norm1.linear", "x_block.adaLN_modulation.1"),
        (r"norm1_context.linear", "context_block.adaLN_modulation.1"),
        (r"\.ff\.", ".x_block.mlp."), (r"\.ff_context\.", ".context_block.mlp."),
        (r"net.0.proj", "fc1"), (r"net.2", "fc2"), (r"^proj_out", "final_layer.linear"),
        (r"norm_out.linear", "final_layer.adaLN_modulation.1"),
    ],
}  # fmt: skip


def original_state(family, model):
    """Returns the model's tensors under its authors' names. The order of packed parts is any."""
    packed = {}
    for key, tensor in model.state_dict().items():
        for pattern, replacement in _ORIGINAL_NAMES[family]:
            key = re.sub(pattern, replacement, key)
        packed.setdefault(key, []).append(tensor)
    return {key: torch.cat(tensors) for key, tensors in packed.items()}


def _padded(matrix, down, across):
    matrix = matrix.view(torch.uint8)
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % across, 0, -len(matrix) % down))


def _swizzled(scales):
    return block(scales).view(len(_padded(scales, 128, 1)), -1).view(torch.float8_e4m3fn)


def nvfp4_parts(weight, producer):
    parts, meant = encode(weight, "modelopt")
    data, scales = parts["weight"], parts["weight_scale"]
    if producer.startswith("comfyui"):
        data, scales = _padded(data << 4 | data >> 4, 16, 1), _swizzled(_padded(scales, 16, 1))
    elif "padded" in producer:
        data, scales = _padded(data, 16, 16), _padded(scales, 16, 16).view(scales.dtype)
    if "swizzled" in producer:
        scales = _swizzled(scales.view(torch.uint8))
    return parts | {
        "weight": data,
        "weight_scale": scales,
        "input_scale": torch.tensor(0.01),
    }, meant


def quantized_state(floats, producer):
    """Returns the tensors, the header and the floats meant. Every fourth matrix is FP8."""
    stored, meant, formats = dict(floats), dict(floats), {}
    for key, weight in floats.items():
        if key.endswith(".weight") and weight.ndim == 2:
            name, is_fp8 = key.removesuffix(".weight"), len(formats) % 4 == 3
            formats[name] = {"format": "float8_e4m3fn" if is_fp8 else "nvfp4"}
            if is_fp8:
                parts, meant[key] = encode(weight, "fp8-rows" if producer == "bfl" else "fp8")
            else:
                parts, meant[key] = nvfp4_parts(weight, producer)
            stored |= {f"{name}.{part}": value.contiguous() for part, value in parts.items()}
    header = {}
    if producer == "comfyui-markers":
        for name, settings in formats.items():
            marker = list(json.dumps(settings).encode())
            stored[f"{name}.comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
    elif producer != "bfl":
        header["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": formats})
    if producer.startswith("modelopt"):
        header["quantization_config"] = json.dumps(MODELOPT_SETTINGS)
    return stored, header, meant


MODELOPT_SETTINGS = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def written(file, tensors, header=None, prefix=""):
    save_file({prefix + key: value.contiguous() for key, value in tensors.items()}, file, header)
    return str(file)
