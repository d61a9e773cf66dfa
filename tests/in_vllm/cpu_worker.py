"""Lets the engine of vLLM's CUDA wheel run on a CPU, through its hooks for workers and backends.

That wheel lacks some operators for the CPU. Attention, rounding to FP8 and two collectives are
written here in PyTorch, and NUMA binding is left out. Triton interprets the engine's kernels.
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends import cpu_attn, registry
from vllm.v1.worker.cpu_worker import CPUWorker

_OPERATORS = torch.library.Library("_C", "FRAGMENT")
_OPERATORS.define("init_cpu_memory_env(int[] nodes) -> ()")
_OPERATORS.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_OPERATORS.define(
    "gelu_quick(Tensor(a!) out, Tensor x) -> ()"
)  # Towers look it up as they are built.
_OPERATORS.define(
    "static_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor by, int[]? group) -> ()"
)


@torch.library.impl(_OPERATORS, "static_scaled_fp8_quant", "CPU")
def _round_to_fp8(out, x, by, group):
    out.copy_((x.float() / by).clamp(-448, 448))


def _all_gatherv(self, tensors, dim, sizes):
    by_rank = [None] * self.world_size
    torch.distributed.all_gather_object(by_rank, tensors, self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def _reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


class Worker(CPUWorker):
    """Naming it makes each process import this file."""

    def __init__(self, vllm_config, **keywords):
        vllm_config.parallel_config.assigned_physical_gpu_ids = None  # the ranks share a NUMA node
        super().__init__(vllm_config, **keywords)

    def shape_of(self, suffix):
        held = self.get_model().named_parameters(remove_duplicate=False)
        return next(list(p.shape) for name, p in held if name.endswith(suffix))


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **keywords):  # the base's is abstract
        super().__init__(*args, **keywords)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(cpu_attn.CPUAttentionBackendImpl):
    """Causal, over a cache of [blocks, heads, tokens, key and value]."""

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, size = slot_mapping[tokens], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[tokens]

    def forward(self, layer, query, key, value, kv_cache, batch, output, **unused):
        output.zero_()
        for request in range(batch.num_reqs if batch else 0):
            start, end = batch.query_start_loc[request : request + 2].tolist()
            length = int(batch.seq_lens[request])
            blocks = kv_cache[batch.block_table_tensor[request]]
            keys, values = blocks.transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, -1)
            visible = torch.ones(length, length, dtype=torch.bool).tril()[length - (end - start) :]
            queries = query[start:end].transpose(0, 1)
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output


@registry.register_backend(registry.AttentionBackendEnum.CPU_ATTN)
class Backend(cpu_attn.CPUAttentionBackend):
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: Builder)
