"""Runs the examples on the CPU, as a user would."""

import os
import runpy
import socket
import subprocess
import sys

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.paths import MODELS, ROOT

CHECKPOINT = MODELS / "llama-ct-nvfp4a16"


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


def test_the_benchmark_of_the_tasks_checks_them():
    tasks = runpy.run_path(ROOT / "benchmarks" / "gpumode.py")
    for make, rows in ((tasks["dual"], (130,)), (tasks["group"], (40, 130))):
        data, exact = make((rows, 128, 256), torch.device("cpu"))
        tasks["check"]((data, exact))
        with pytest.raises(AssertionError):
            tasks["check"]((data, lambda exact=exact: [each * 1.01 for each in exact()]))


def test_a_report_is_one_file_and_goes_on_after_a_failure(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "ran $*"\ncase "$*" in *pytest*) exit 1; esac\n')
    python.chmod(0o755)
    command = [ROOT / "scripts" / "report.sh", python, "sm_100"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    (report,) = (tmp_path / "report").iterdir()
    summary, _, steps = report.read_text().partition("##")
    assert "- tests: FAILED" in summary and "- tuning: passed" in summary
    assert "--require-arch sm_100" in steps and "nvfp4_cutlass tune" in steps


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
