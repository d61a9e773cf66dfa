"""Runs vLLM's own release on the CPU, in the environment of `make test-vllm`."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))  # This finds tests.support.
# vLLM reads these as it is imported, and its child processes inherit them.
os.environ |= {
    # Nothing but loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # See cpu_worker.py. vLLM keeps Triton without a driver only if the GPUs are hidden.
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": str(HERE),
    # A single rank stays in this process, where tests can look at its layers.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": str(Path(sys.prefix) / "vllm-cache"),
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_full_collections(monkeypatch):
    """vLLM asks for several with each engine, and they would be most of the suite's time."""
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
