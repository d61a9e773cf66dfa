"""Runs the examples on the CPU, as a user would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nvfp4_cutlass as nv

ROOT = Path(__file__).parents[1]
CHECKPOINT = ROOT / "tests" / "data" / "models" / "llama-ct-nvfp4a16"


def output_of(*arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    changes = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | changes, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_gemm_and_gemv():
    assert "Both match float64." in output_of("examples/gemm_and_gemv.py")


def test_expert_layer():
    assert "y [24, 512] matches float64." in output_of("examples/expert_layer.py")


def test_gpu_mode():
    assert "c [128, 256, 2] matches" in output_of("examples/gpu_mode.py")


def test_generate(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    text = output_of(
        "examples/generate.py", CHECKPOINT, "w5 w6", "--tokenizer", tmp_path, "--tokens", 4
    )
    model = nv.from_pretrained(CHECKPOINT, device="cpu")
    tokens = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False)
    assert text.split() == [f"w{token}" for token in tokens[0].tolist()]


def test_tensor_parallel():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    text = output_of("-m", "torch.distributed.run", *options, "examples/tensor_parallel.py")
    for rank in (0, 1):
        assert f"Rank {rank} holds [[512, 256], [256, 512]], and matches" in text
