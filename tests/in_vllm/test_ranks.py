"""Two ranks in processes of their own, which find the plug-in by its entry point."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from engine import BOUNDS, MODELS, ON_THE_CPU, centred, error_of, expected_of, serving
from made_models import with_biases_and_a_head

from tests.support.producers import TOKENS, logits_of, relative_error


def test_tensor_parallelism(tmp_path):
    made, _ = with_biases_and_a_head("modelopt")
    with serving(made.write(tmp_path), tensor_parallel_size=2) as llm:
        error = error_of(llm, TOKENS, logits_of(made.model))
        assert llm.collective_rpc("shape_of", args=["down_proj.weight"]) == [[64, 24]] * 2
    print(f"error: {error:.2e}")
    assert error < BOUNDS["float16"]


@pytest.mark.parametrize(
    ("sample", "stay_whole", "shape"),
    [
        ("qwen3moe-ct-nvfp4-unfused", False, [8, 96, 64]),
        ("qwen3moe-modelopt-nvfp4", True, [4, 192, 64]),
    ],
    ids=["tensor parallelism", "expert parallelism"],
)
def test_experts(sample, stay_whole, shape):
    with serving(sample, tensor_parallel_size=2, enable_expert_parallel=stay_whole) as llm:
        error = error_of(llm, *expected_of(sample))
        assert llm.collective_rpc("shape_of", args=["w13_weight"]) == [shape] * 2
    print(f"error: {error:.2e}")
    assert error < BOUNDS["float16"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def server_of(sample, **settings):
    """Runs `vllm serve`, and gives a client."""
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", MODELS / sample]
    for name, value in (ON_THE_CPU | settings | {"host": "127.0.0.1", "port": port}).items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(json.dumps(value) if isinstance(value, dict) else str(value))
    with subprocess.Popen(command) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None, "the server stopped"
                time.sleep(1)
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False
            ) as client:
                yield client
        finally:
            server.terminate()


def test_the_server_with_experts_shared_between_data_parallel_ranks():
    sample = "qwen3moe-ct-nvfp4-unfused"
    tokens, logits = expected_of(sample)
    settings = {"quantization": "nvfp4_cutlass", "dtype": "float16", "enforce_eager": True}
    settings |= {"data_parallel_size": 2, "enable_expert_parallel": True, "max_logprobs": -1}
    settings |= {"tokens_only": True, "api_server_count": 1, "distributed_executor_backend": "uni"}
    settings["data_parallel_coordinator_startup_timeout_seconds"] = 900  # for a busy machine
    request = {"token_ids": tokens[0].tolist()}
    request["sampling_params"] = {"max_tokens": 1, "prompt_logprobs": -1, "detokenize": False}
    with server_of(sample, **settings) as client:
        for rank in "01":
            headers = {"X-data-parallel-rank": rank}
            answer = client.post("/inference/v1/generate", json=request, headers=headers)
            rows = answer.raise_for_status().json()["prompt_logprobs"][1:]
            served = [[row[str(token)]["logprob"] for token in range(len(row))] for row in rows]
            error = relative_error(centred(torch.tensor(served)), centred(logits[0, :-1]))
            print(f"error: {error:.2e}")
            assert error < BOUNDS["float16"]
