"""Many tokens on Hopper, with wgmma; see cpp/sm90.cuh."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from ..formats.codes import BYTES_PER_VALUE
from ..formats.matrix import pieces
from ..runtime.device import Gpu
from ..runtime.kernel import Kernel, ints
from ..runtime.memory import ceil_div
from ..runtime.placeholders import has_aligned_rows
from ..runtime.steps import Steps
from . import abi, finish_sums, fusion
from .backend import Backend, Rank
from .call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from .config import Tiled

CHUNK = 256  # values of K in one step of the main loop
# The tiles, by (weight rows, prepared) and then by tokens; those that are seldom the fastest are
# left out. Each has an SM's microseconds for one chunk. These and the estimate's other constants
# were fitted on an H100, over 1100 problems with M from 2 to 4096. benchmarks/selection.py tries
# them on others.
_CHUNK_TIMES = {
    (64, False): {
        8: 0.35, 16: 0.37, 24: 0.39, 32: 0.43, 48: 0.57, 64: 0.64, 80: 0.74, 96: 0.79, 112: 0.84,
        128: 0.89, 144: 0.98, 176: 1.06, 208: 1.20, 256: 1.30,
    },
    (128, False): {
        8: 0.65, 16: 0.69, 24: 0.76, 32: 0.79, 48: 0.88, 64: 0.98, 112: 1.47, 144: 1.63, 176: 1.79,
        192: 1.91, 208: 2.01, 224: 2.12, 240: 2.23, 256: 2.36,
    },
    (64, True): {
        48: 0.43, 64: 0.51, 96: 0.61, 128: 0.74, 144: 0.80, 208: 1.08,
    },
    (128, True): {
        80: 1.00, 96: 1.12, 112: 1.21, 128: 1.31, 144: 1.41, 160: 1.53, 176: 1.68, 208: 1.98,
        224: 2.15, 256: 2.44,
    },
}  # fmt: skip
_BYTES_PER_MICROSECOND = 2.72e6
_START = 1.34
# NVFP4 tokens that every block decodes for itself. More would cost more than a launch does.
_DECODED_TOKENS = (8, 16, 32)


Own = TypeVar("Own", bound="Config")


class Args(abi.FusedArgs):
    cpp_name = "sm90::Args"
    _fields_ = ints("split streamed")


@dataclass(frozen=True)
class Config(Tiled):
    family: ClassVar[str] = "sm90"
    bytes_per_weight: ClassVar[float] = BYTES_PER_VALUE

    prepared: bool  # a first launch rearranges the activations
    split: int = 1  # how many blocks of a cluster share a tile's K
    streamed: bool = False  # stream-K

    @classmethod
    def schedules_of(cls: type[Own], rows: int, tokens: int, prepared: bool) -> list[Own]:
        name = f"{rows}x{tokens}" + "_prepared" * prepared
        return [
            cls(name, rows, tokens, prepared),
            *(cls(f"{name}_split{split}", rows, tokens, prepared, split) for split in range(2, 7)),
            cls(f"{name}_streamed", rows, tokens, prepared, streamed=True),
        ]

    @property
    def chunk_time(self) -> float:
        return _CHUNK_TIMES[self.rows, self.prepared][self.tokens]

    @property
    def feed(self) -> str:
        if self.prepared:
            return "kPrepared"
        # Rearranging activations pays while a block has more weight rows than tokens.
        return "kStaged" if self.tokens < self.rows and self.tokens <= 64 else "kDirect"

    @property
    def teams(self) -> int:
        """A second set of warpgroups hides latency, where registers and shared memory allow."""
        return 2 if self.tokens <= (64 if self.rows == 64 else 16) else 1

    def takes(self, problem: Problem) -> bool:
        if (self.split - 1) * CHUNK >= problem.k:
            return False
        if problem.activations == "nvfp4":
            return self.prepared or self.tokens in _DECODED_TOKENS
        # Elsewhere staging is cheap, or the tensor cores hide the gathering of weights.
        return not self.prepared or (self.rows == 128 and self.tokens <= 160)

    def kernel(self, activations: str) -> Kernel:
        tile = f"{abi.CPP_TYPES[activations]}, {self.rows}, {self.tokens}"
        return Kernel(
            f"{self.family}-{activations}-{self.rows}x{self.tokens}" + "-prepared" * self.prepared,
            "sm90.cuh",
            f"sm90::run<sm90::Config<{tile}, sm90::Feed::{self.feed}, {self.teams}>>",
            Args,
            uses_cutlass=True,
        )


def with_floor(busy: float, weight_bytes: float) -> float:
    """However well the work is spread, memory sets a floor, and slows it nearby."""
    return float((busy**6 + (weight_bytes / _BYTES_PER_MICROSECOND) ** 6) ** (1 / 6))


def microseconds(config: Config, p: Problem, gpu: Gpu) -> float:
    rows, tokens, split = config.rows, config.tokens, config.split
    tiles = config.tile_count(p)
    chunks, sums = ceil_div(p.k, CHUNK), rows * tokens / 1024
    chunk_time = config.chunk_time
    if p.activations == "nvfp4" and not config.prepared:
        chunk_time *= 1 + 0.73 * tokens / rows  # every block decodes its tokens

    # A cluster lies within one group of SMs, so larger ones leave some idle.
    sms = gpu.sm_count if split <= 2 else gpu.sm_count - 5 * split
    waves = ceil_div(tiles, max(1, sms // split))
    busy, extra = waves * ceil_div(chunks, split) * chunk_time, waves * (0.29 + 0.07 * sums)
    if split > 1:
        extra += waves * (0.18 + 0.16 * split + 0.086 * sums) + (waves - 1) * 1.21
    elif config.streamed:
        # The longer K is, the fewer blocks read the same part at once, and the slower L2 gets.
        from_l2 = 0.006 * (tokens + 0.55 * rows) * chunks / (chunks + 5.0)
        busy = ceil_div(tiles * chunks, sms) * max(chunk_time, from_l2)
        extra += 0.71 + (0.117 + 0.0045 * chunks) * sums + 0.55 * min(sms / tiles, chunks)
    if config.prepared:
        extra += 2.38 + p.batch * p.m * p.k * (0.5e-6 if p.activations == "nvfp4" else 0.97e-6)

    return (
        _START + extra + with_floor(busy, p.batch * p.weight_rows * p.k * config.bytes_per_weight)
    )


class Sm90(Backend[Config]):
    archs = (90,)
    hardware = "a Hopper GPU (sm_90)"
    activations = GPU_ACTIVATIONS
    features = ("bias", "alpha", *FUSED_FEATURES)
    k_multiple = 64

    def rank(self, problem: Problem, gpu: Gpu) -> Rank | None:
        return Rank.FIRST if problem.m > 1 else None

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        return [config for config in self.configs.values() if config.takes(problem)]

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        return microseconds(config, problem, gpu)

    def worth_timing(self, ranked: list[Config], problem: Problem, gpu: Gpu) -> list[Config]:
        most = 1.5 * microseconds(ranked[0], problem, gpu)
        return [config for config in ranked if microseconds(config, problem, gpu) <= most]

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [config.kernel(problem.activations)]

    def helpers(self) -> list[Kernel]:
        return [fusion.KERNEL]

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        p, most_values = call.problem, finish_sums.SCRATCH_BYTES // 2
        if not _can_fuse(call):
            steps.warn(
                "the residual is added by a second launch, because its rows are not contiguous "
                "pairs of aligned elements"
            )
            fusion.add_separately(steps, call, lambda plain: self.add_steps(steps, plain, config))
            return
        parts = [call.aligned(steps, code_bytes=16, scale_bytes=4)]
        if config.prepared and p.batch * p.m * p.k > most_values:
            parts = [parts[0].part(*piece) for piece in pieces(p.batch, p.m, p.k, most_values)]
        for part in parts:
            launch(steps, part, config)


def launch(steps: Steps, call: Call, config: Config) -> None:
    abi.launch(
        steps,
        config.kernel(call.problem.activations),
        call,
        may_want_workspace=config.prepared or config.streamed,
        split=config.split,
        streamed=config.streamed,
    )


def _can_fuse(call: Call) -> bool:
    residual = call.epilogue.residual
    if residual is None:
        return True
    in_pairs = residual.shape[2] % 2 == 0 and has_aligned_rows(
        residual, 2 * residual.element_size()
    )
    return in_pairs and residual.stride(1) < 2**32


SM90 = Sm90(
    "sm90",
    [
        config
        for (rows, prepared), times in _CHUNK_TIMES.items()
        for tokens in times
        for config in Config.schedules_of(rows, tokens, prepared)
    ],
)
