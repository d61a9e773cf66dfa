"""Many tokens on Hopper, with wgmma; see cpp/sm90.cuh."""

from ..formats.matrix import pieces
from ..gpu import Gpu, Kernel
from . import abi, finish_sums
from .backend import SingleKernelBackend
from .call import Call, Problem
from .config import Config

CHUNK = 256  # values of K in one step of the main loop
STREAMED = 0  # the k_split of stream-K

_ROWS = (64, 128)
_TOKENS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_PREPARED_TOKENS = (64, 96, 128, 192, 256)
_MOST_DECODED_TOKENS = 32  # decoding more in every block costs more than a launch does


def _feed(config: Config) -> str:
    if config.prepared:
        return "kPrepared"
    # Rearranging activations pays while a block has more weight rows than tokens.
    return "kStaged" if config.tokens < config.rows and config.tokens <= 64 else "kDirect"


def _teams(config: Config) -> int:
    """A second set of warpgroups hides latency, where registers and shared memory allow one."""
    return 2 if config.tokens <= (64 if config.rows == 64 else 16) else 1


def _takes(config: Config, activations: str) -> bool:
    if activations == "nvfp4":
        return config.prepared or config.tokens <= _MOST_DECODED_TOKENS
    # Elsewhere staging is cheap, or the tensor cores hide the gathering of weights.
    return not config.prepared or (config.rows == 128 and 64 < config.tokens <= 128)


class Sm90(SingleKernelBackend):
    code_alignment = 16
    scale_alignment = 4
    bind = staticmethod(abi.bind_with_workspace)

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if gpu is None or gpu.arch != 90:
            return "needs tensors on a Hopper GPU (sm_90)"
        if problem.k % 64:
            return f"needs K to be a multiple of 64, got {problem.k}"
        return super().refusal(problem, gpu)

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        return [
            config
            for config in self.configs.values()
            if (config.k_split - 1) * CHUNK < problem.k and _takes(config, problem.activations)
        ]

    def kernel(self, config: Config, activations: str) -> Kernel:
        tile = f"{abi.CPP_TYPES[activations]}, {config.rows}, {config.tokens}"
        return abi.gemm_kernel(
            f"sm90-{activations}-{config.rows}x{config.tokens}" + "-prepared" * config.prepared,
            "sm90.cuh",
            f"sm90::run<sm90::Config<{tile}, sm90::Feed::{_feed(config)}, {_teams(config)}>>",
            uses_cutlass=True,
        )

    def run(self, call: Call, config: Config) -> abi.Relaunch | None:
        p, most_values = call.problem, finish_sums.SCRATCH_BYTES // 2
        if not config.prepared or p.batch * p.m * p.k <= most_values:
            return super().run(call, config)
        for batches, tokens in pieces(p.batch, p.m, p.k, most_values):
            super().run(call.part(batches, tokens), config)
        return None


def _splits(rows: int, tokens: int) -> tuple[int, ...]:
    """Large clusters pay only for so few tiles that a small one is best too."""
    return (1, 2, 3, 4, 6, STREAMED) if rows == 64 and tokens <= 128 else (1, 2, STREAMED)


def _config(rows: int, tokens: int, prepared: bool, split: int) -> Config:
    division = {1: "", STREAMED: "_streamed"}.get(split, f"_split{split}")
    name = f"{rows}x{tokens}" + "_prepared" * prepared + division
    return Config(name, rows, tokens, split, prepared=prepared)


SM90 = Sm90(
    "sm90",
    [
        _config(rows, tokens, prepared, split)
        for prepared, token_counts in ((False, _TOKENS), (True, _PREPARED_TOKENS))
        for tokens in token_counts
        for rows in _ROWS
        for split in _splits(rows, tokens)
    ],
)
