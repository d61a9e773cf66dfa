"""Many tokens on Hopper, with wgmma; see cpp/sm90.cuh."""

from ..formats.matrix import pieces
from ..gpu import Gpu, Kernel
from . import abi, finish_sums
from .backend import SingleKernelBackend
from .call import Call, Problem
from .config import Config

CHUNK = 256  # values of K in one step of the main loop
STREAMED = 0  # the k_split of stream-K

# (weight rows, prepared): the tokens of each tile. Sizes that are seldom the fastest are left out.
_TILES = {
    (64, False): (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 176, 208, 256),
    (128, False): (8, 16, 24, 32, 48, 64, 112, 144, 176, 192, 208, 224, 240, 256),
    (64, True): (48, 64, 96, 128, 144, 208),
    (128, True): (80, 96, 112, 128, 144, 160, 176, 208, 224, 256),
}
_SPLITS = (1, 2, 3, 4, 5, 6, STREAMED)
# NVFP4 tokens that every block decodes for itself. More would cost more than a launch does.
_DECODED_TOKENS = (8, 16, 32)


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
        return config.prepared or config.tokens in _DECODED_TOKENS
    # Elsewhere staging is cheap, or the tensor cores hide the gathering of weights.
    return not config.prepared or (config.rows == 128 and config.tokens <= 160)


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


def _config(rows: int, tokens: int, prepared: bool, split: int) -> Config:
    division = {1: "", STREAMED: "_streamed"}.get(split, f"_split{split}")
    name = f"{rows}x{tokens}" + "_prepared" * prepared + division
    return Config(name, rows, tokens, split, prepared=prepared)


SM90 = Sm90(
    "sm90",
    [
        _config(rows, tokens, prepared, split)
        for (rows, prepared), token_counts in _TILES.items()
        for tokens in token_counts
        for split in _SPLITS
    ],
)
