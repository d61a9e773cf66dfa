"""Loading takes little more memory than the weights. As a script, prints how much more."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import nvfp4_cutlass as nv
from tests.support.paths import ROOT

transformers = pytest.importorskip("transformers")

E4M3 = torch.float8_e4m3fn


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape[-1:], dtype=torch.uint8).expand(shape).contiguous()


def nvfp4(name, n, k):
    return {
        f"{name}.weight": random_bytes(0, 256, n, k // 2),
        f"{name}.weight_scale": random_bytes(40, 100, n, k // 16).view(E4M3),
        f"{name}.weight_scale_2": torch.tensor(1e-3),
    }


def stored(key, shape):
    """MXFP4 for gate and up, stacked; NVFP4 for down, one by one; FP8 for the head."""
    if key.endswith("gate_up_proj"):
        count, k, n = shape
        return {
            f"{key}_blocks": random_bytes(0, 256, count, n, k // 32, 16),
            f"{key}_scales": random_bytes(118, 124, count, n, k // 32),
        }
    if key.endswith("down_proj"):
        return {k: v for e in range(shape[0]) for k, v in nvfp4(f"{key}.{e}", *shape[1:]).items()}
    if key.endswith("down_proj_bias"):
        return {f"{key[:-5]}.{e}.bias": torch.ones(shape[1]).bfloat16() for e in range(shape[0])}
    if key.endswith("_proj.weight"):
        return nvfp4(key.removesuffix(".weight"), *shape)
    if key == "lm_head.weight":
        return {key: random_bytes(0, 100, *shape).view(E4M3), f"{key}_scale": torch.tensor(0.01)}
    return {key: torch.ones(shape, dtype=torch.bfloat16)}


def write(folder, layers, width):
    config = transformers.GptOssConfig(
        vocab_size=8 * width, hidden_size=width, intermediate_size=width, num_hidden_layers=layers,
        num_attention_heads=8, num_key_value_heads=2, num_local_experts=8, dtype=torch.bfloat16,
    )  # fmt: skip
    with torch.device("meta"):
        state = transformers.GptOssForCausalLM(config).state_dict()
    config.quantization_config = {"quant_method": "modelopt"}
    config.save_pretrained(folder)
    tensors = {k: v for key, meta in state.items() for k, v in stored(key, meta.shape).items()}
    save_file(tensors, folder / "model.safetensors")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_over_weights(folder, device):
    nv.from_pretrained(folder / "tiny", device=device)  # imports what loading needs
    on_cpu = device == "cpu"
    before = resident("VmRSS") if on_cpu else 0
    model = nv.from_pretrained(folder / "large", device=device)
    peak = resident("VmHWM") if on_cpu else torch.cuda.max_memory_allocated()
    return (peak - before) / model.get_memory_footprint()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_is_near_the_size_of_the_weights(device, tmp_path):
    write(tmp_path / "tiny", layers=1, width=64)
    write(tmp_path / "large", layers=24, width=1024)
    # A fresh process has no earlier peak, and no freed memory to use again.
    command = [sys.executable, "-m", __name__, tmp_path, str(device)]
    ratio = float(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    print(f"peak memory over weights: {ratio:.3f}")
    (tmp_path / "large" / "model.safetensors").unlink()
    assert 0.95 < ratio < 1.15


if __name__ == "__main__":
    print(peak_over_weights(Path(sys.argv[1]), sys.argv[2]))
