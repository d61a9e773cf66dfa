"""Shards an MLP over the ranks: on GPUs if there is one for each rank, else on the CPU.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import nvfp4_cutlass as nv

if "WORLD_SIZE" not in os.environ:
    raise SystemExit(__doc__)
ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (ranks,))

torch.manual_seed(0)
mlp = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
mlp = nv.quantize_model(mlp.to(device, torch.bfloat16))
x = torch.randn(8, 256).to(device, torch.bfloat16)
expected = mlp(x)

parallelize_module(mlp, mesh, {"0": nv.ColwiseParallel(), "2": nv.RowwiseParallel()})

torch.testing.assert_close(mlp(x), expected, rtol=1.6e-2, atol=1e-3)
shapes = [list(mlp[index].weight.shape) for index in (0, 2)]
print(f"Rank {dist.get_rank()} holds {shapes}, and matches the unsharded MLP.")
dist.barrier()  # a gloo thread that still holds a tensor when Python exits aborts the process
dist.destroy_process_group()
