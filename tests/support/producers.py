"""Small checkpoints as their producers lay them out, with the float model that they mean."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

import nvfp4_cutlass as nv
from tests.support.oracle import CODE_VALUES, values_of

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
TOKENS = torch.arange(3, 15)[None]
SIZES = dict(
    vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=1, head_dim=16,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15, pad_token_id=0,
    bos_token_id=1, eos_token_id=2,
)  # fmt: skip


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits.float().cpu()


def relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


def _nearest_codes(values):
    codes = (values[..., None] - torch.tensor(CODE_VALUES)).abs().argmin(-1).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def mxfp4_values(data, exponents):
    ones = torch.full((*data.shape[:-1], data.shape[-1] // 8), 0x38)
    return values_of(data, ones) * (exponents.double() - 127).exp2().repeat_interleave(32, -1)


def _fp8(weight, kind):
    n, k = weight.shape[-2:]
    down, across = {"fp8": (n, k), "fp8-rows": (1, k)}.get(kind, (32, 64))
    sizes = torch.nn.functional.max_pool2d(
        weight.abs().view(-1, n, k), (down, across), ceil_mode=True
    )
    scale = (sizes.clamp(min=1e-6) / 448).bfloat16().view(*weight.shape[:-2], *sizes.shape[1:])
    wide = scale.float().repeat_interleave(down, -2).repeat_interleave(across, -1)[..., :n, :k]
    data = (weight / wide).clamp(-448, 448).to(E4M3)
    stored = {
        "fp8": {"weight_scale": scale.float().squeeze(), "input_scale": torch.tensor(0.5)},
        "fp8-rows": {"weight_scale": scale},
        "fp8-blocks": {"weight_scale_inv": scale},
        "fp8-blocks-modelopt": {"weight_scale": scale[..., None, :, None]},
    }
    return {"weight": data, **stored[kind]}, data.float() * wide


def _fp8_with_powers_of_two(weight, block, scale_name, scale_dtype):
    sizes = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scale, (n, k) = (sizes / 448).log2().ceil().exp2(), weight.shape
    wide = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:n, :k]
    data = (weight / wide).to(E4M3)
    return {"weight": data, scale_name: scale.to(E8M0).view(scale_dtype)}, data.float() * wide


def encode(weight, kind, block=16):
    """The parts that are stored for a weight [..., N, K], and the values that they mean."""
    if kind.startswith("fp8"):
        return _fp8(weight, kind)
    if kind == "mxfp8":
        return _fp8_with_powers_of_two(weight, (1, 32), "weight_scale_inv", torch.uint8)
    if kind == "deepseek-fp8":
        return _fp8_with_powers_of_two(weight, (128, 128), "scale", E8M0)
    if kind == "deepseek-fp4":
        parts, meant = encode(weight, "mxfp4")
        codes, bits = parts["weight_packed"], parts["weight_scale"]
        return {"weight": codes.view(torch.int8), "scale": bits.view(E8M0)}, meant
    if kind == "mxfp4":
        powers = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
        data, bits = (
            _nearest_codes(weight / powers.exp2().repeat_interleave(32, -1)),
            (powers + 127).byte(),
        )
        return {"weight_packed": data, "weight_scale": bits}, mxfp4_values(data, bits).float()
    multiplier = weight.abs().amax((-2, -1), keepdim=True) / (6 * 448)
    sizes = weight.unflatten(-1, (-1, block)).abs().amax(-1)
    scales = (sizes / 6 / multiplier).clamp(2**-9, 448).to(E4M3)
    data = _nearest_codes(weight / (scales.float() * multiplier).repeat_interleave(block, -1))
    parts = {"weight": data, "weight_scale_2": multiplier.squeeze()}
    if kind == "compressed-tensors":
        parts = {"weight_packed": data, "weight_global_scale": 1 / multiplier.flatten()}
    bits = scales.view(torch.uint8).repeat_interleave(block // 16, -1)
    meant = values_of(data, bits).float() * multiplier
    return parts | {"weight_scale": scales}, meant


def _sizes(settings):
    """Returns SIZES with these changes. A size that is set to None is left to the model."""
    return {k: v for k, v in (SIZES | settings).items() if v is not None or k not in SIZES}


class Made:
    """A random model. Storing a weight also rounds the model's own to what the checkpoint means."""

    def __init__(self, model_type, **settings):
        import transformers

        config = transformers.AutoConfig.for_model(model_type, **_sizes(settings))
        self.model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
        self.model.requires_grad_(False)
        for name, parameter in self.model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.3)
        self.tensors = dict(self.model.state_dict())
        if getattr(config, "tie_word_embeddings", False):
            del self.tensors["lm_head.weight"]
        self.config = json.loads(self.model.config.to_json_string(use_diff=False)) | {
            "dtype": "float32",
            "architectures": [type(self.model).__name__],
            "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        }

    def store(self, name, weight, kind):
        parts = {"weight": weight}
        if kind != "float":
            parts, meant = encode(weight.contiguous(), kind)
            weight.copy_(meant)
        self.tensors |= {f"{name}.{part}": value for part, value in parts.items()}

    def quantize(self, pattern, kind="modelopt"):
        for key in [key for key in self.tensors if re.search(rf"({pattern})\.weight$", key)]:
            self.store(key.removesuffix(".weight"), self.tensors.pop(key), kind)
        return self

    def _experts(self, pattern):
        """Takes each stacked parameter out, as [E, N, K], with its bias."""
        for key in [k for k in self.tensors if re.search(rf"{pattern}.*experts\.\w+_proj$", k)]:
            owner, _, name = key.rpartition(".")
            module, weight = self.model.get_submodule(owner), self.tensors.pop(key)
            weight = weight.mT if getattr(module, "is_transposed", True) else weight
            yield owner, name.removesuffix("_proj"), module, weight

    def split_experts(self, kind="modelopt", naming="{expert}.{side}_proj", pattern=""):
        for owner, role, module, weight in self._experts(pattern):
            bias, half = self.tensors.pop(f"{owner}.{role}_proj_bias", None), weight.shape[1] // 2
            rows = {role: slice(None)}
            if role == "gate_up" and getattr(module, "is_concatenated", True):
                rows = {"gate": slice(half), "up": slice(half, None)}
            elif role == "gate_up":
                rows = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
            for side, own in rows.items():
                for expert in range(len(weight)):
                    number = {"gate": 1, "down": 2, "up": 3}[side]
                    name = f"{owner}.{naming.format(expert=expert, side=side, number=number)}"
                    # Every expert and side gets another global scale.
                    self.store(name, weight[expert, own].mul_(0.5 + expert / 4 + number / 5), kind)
                    if bias is not None:
                        self.tensors[f"{name}.bias"] = bias[expert, own]
        return self

    def stack_experts(self, kind="modelopt", is_transposed=False, pattern=""):
        for owner, role, _, weight in self._experts(pattern):
            weight.mul_(torch.linspace(0.5, 2, len(weight))[:, None, None])
            parts, meant = encode(weight.contiguous(), kind)
            weight.copy_(meant)
            if kind == "mxfp4":
                blocks = parts["weight_packed"].unflatten(-1, (-1, 16))
                parts = {"blocks": blocks, "scales": parts["weight_scale"]}
            for part, value in parts.items():
                key = f"{owner}.{role}_proj" + ("" if part == "weight" else f"_{part}")
                self.tensors[key] = value.mT if is_transposed and value.ndim == 3 else value
        return self

    def rename(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, k): v for k, v in self.tensors.items()}
        return self

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {key: value.contiguous().clone() for key, value in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def assert_same(self, model):
        # fp16 is 8 times finer than bf16, which a router needs to choose the same experts.
        # Some models keep their embedding, and so their `dtype`, in fp32.
        dtype = min((p.dtype for p in model.parameters()), key=lambda each: each.itemsize)
        bound = {torch.float32: 1e-5, torch.float16: 0.01, torch.bfloat16: 0.02}[dtype]
        assert relative_error(logits_of(model), logits_of(self.model)) < bound

    def loaded(self, folder, device="cpu", gpu_dtype=torch.float16, **keywords):
        """Checked against the float model."""
        dtype = torch.float32 if torch.device(device).type == "cpu" else gpu_dtype
        model = nv.from_pretrained(self.write(folder), device=device, dtype=dtype, **keywords)
        self.assert_same(model)
        return model


def as_a_server_reads(folder, float_model):
    """A compressed-tensors checkpoint decoded by vLLM's rule: one global scale for a fused set."""
    import transformers

    stored = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    divisors = {k: stored.pop(k) for k in [*stored] if k.endswith(".weight_global_scale")}
    for key in divisors:
        fused = re.sub(r"\.[qkv]_proj\.", ".[qkv]_proj.", key)
        fused = re.sub(r"\.(gate|up)_proj\.", ".(gate|up)_proj.", fused)
        fused = re.sub(r"\.w[13]\.", ".w[13].", fused)
        fused = re.sub(r"\.(q_a_proj|kv_a_proj_with_mqa)\.", r".(q|kv)_a_proj\\w*.", fused)
        divisor = max(value for other, value in divisors.items() if re.fullmatch(fused, other))
        name = key.removesuffix("_global_scale")
        bits = stored.pop(f"{name}_scale").view(torch.uint8)
        stored[name] = values_of(stored.pop(f"{name}_packed"), bits).float() / divisor
    config = transformers.AutoConfig.for_model(**float_model.config.to_dict())
    vars(config).pop("quantization_config", None)
    model, report = type(float_model).from_pretrained(
        None, config=config, state_dict=stored, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model
