"""Many tokens on Hopper, with wgmma; see cpp/sm90.cuh."""

import functools
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from ...formats.codes import BYTES_PER_VALUE
from ...formats.matrix import pieces
from ...runtime.device import Gpu, gpu_of
from ...runtime.kernel import Kernel, ints
from ...runtime.placeholders import has_aligned_rows
from ...runtime.steps import Steps
from ..base import abi
from ..base.backend import Backend, Rank
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from ..base.config import Tiled
from ..elementwise import finish_fusion, finish_sums
from .sm90_time import CHUNK, assisted_chunks, microseconds

# The tiles, by (weight rows, prepared) and then by tokens; those that are seldom the fastest are
# left out. Each has an SM's microseconds for one chunk, fitted with the rest of sm90_time.py.
_CHUNK_TIMES = {
    (64, False): {
        8: 0.326, 16: 0.338, 24: 0.385, 32: 0.414, 48: 0.551, 64: 0.601, 80: 0.727, 96: 0.778,
        112: 0.813, 128: 0.877, 144: 0.992, 176: 1.122, 208: 1.219, 256: 1.316,
    },
    (128, False): {
        8: 0.657, 16: 0.695, 32: 0.707, 48: 0.866, 64: 0.975, 176: 1.801, 192: 1.915, 208: 1.972,
        224: 2.102, 240: 2.243, 256: 2.378,
    },
    (64, True): {
        48: 0.430, 64: 0.482, 96: 0.596, 128: 0.718, 144: 0.781, 208: 1.039,
    },
    (128, True): {
        80: 0.995, 96: 1.093, 112: 1.171, 128: 1.258, 144: 1.356, 160: 1.488, 176: 1.628,
        208: 1.913, 224: 2.044, 256: 2.349,
    },
}  # fmt: skip
# Tiles that a release had, as (rows, tokens, prepared), and those that now serve their names.
_RETIRED_FOR_16_BITS = {
    (128, 24, False): (128, 32, False),
    (128, 112, False): (128, 112, True),
    (128, 144, False): (128, 144, True),
    (128, 160, True): (128, 176, False),
}
_RETIRED_FOR_NVFP4 = {(128, 16, False): (128, 32, False), (128, 96, True): (128, 112, True)}
_SAVED_BY_ROUNDING = 1.4  # microseconds: a launch to quantize, less what it adds to preparing
# NVFP4 tokens that every block decodes for itself. More would cost more than a launch does.
_DECODED_TOKENS = (8, 16, 32)


Own = TypeVar("Own", bound="Config")


class Args(abi.FusedArgs):
    cpp_name = "sm90::Args"
    _fields_ = ints("split streamed assisted_chunks unrounded")


@dataclass(frozen=True)
class Config(Tiled):
    family: ClassVar[str] = "sm90"
    bytes_per_weight: ClassVar[float] = BYTES_PER_VALUE

    prepared: bool  # a first launch rearranges the activations
    split: int = 1  # how many blocks of a cluster share a tile's K
    streamed: bool = False  # stream-K
    assisted: bool = False  # spare SMs take the end of each tile's K

    @classmethod
    def schedules_of(cls: type[Own], rows: int, tokens: int, prepared: bool) -> list[Own]:
        name = f"{rows}x{tokens}" + "_prepared" * prepared
        return [
            cls(name, rows, tokens, prepared),
            *(cls(f"{name}_split{split}", rows, tokens, prepared, split) for split in range(2, 7)),
            cls(f"{name}_streamed", rows, tokens, prepared, streamed=True),
            cls(f"{name}_assisted", rows, tokens, prepared, assisted=True),
            cls(f"{name}_split2_assisted", rows, tokens, prepared, 2, assisted=True),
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

    def replacement(self, activations: str) -> tuple[int, int, bool] | None:
        retired = _RETIRED_FOR_NVFP4 if activations == "nvfp4" else _RETIRED_FOR_16_BITS
        return retired.get((self.rows, self.tokens, self.prepared))

    def takes(self, problem: Problem) -> bool:
        if (self.split - 1) * CHUNK >= problem.k or self.replacement(problem.activations):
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


class Sm90(Backend[Config]):
    archs = (90,)
    hardware = "a Hopper GPU (sm_90)"
    activations = GPU_ACTIVATIONS
    features = ("bias", "alpha", *FUSED_FEATURES)
    k_multiple = 32

    def rank(self, problem: Problem, gpu: Gpu) -> Rank | None:
        if problem.m == 1:
            return None
        # Scales that come in pairs are slow to gather, which few tokens cannot hide.
        return Rank.THIRD if problem.k % 64 and problem.m <= 12 else Rank.FIRST

    def in_place_of(self, config: Config, problem: Problem) -> Config:
        if tile := config.replacement(problem.activations):
            schedule = (config.split, config.streamed, config.assisted)
            others = Config.schedules_of(*tile)
            return next(c for c in others if (c.split, c.streamed, c.assisted) == schedule)
        return config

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
        return [finish_fusion.KERNEL]

    def rounding_config(self, call: Call, chosen: Config, gpu: Gpu) -> Config | None:
        if chosen.prepared:
            return chosen
        p = call.problem
        best = _best_prepared(p, gpu)
        gain = microseconds(chosen, p, gpu) + _SAVED_BY_ROUNDING - microseconds(best, p, gpu)
        return best if gain > 0 else None

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        p, most_values = call.problem, finish_sums.SCRATCH_BYTES // 2
        if not _can_fuse(call):
            steps.warn(
                "the residual is added by a second launch, because its rows are not contiguous "
                "pairs of aligned elements"
            )
            finish_fusion.add_separately(
                steps, call, lambda plain: self.add_steps(steps, plain, config)
            )
            return
        parts = [call.aligned(steps, code_bytes=16, scale_bytes=2)]
        if config.prepared and p.batch * p.m * p.k > most_values:
            parts = [parts[0].part(*piece) for piece in pieces(p.batch, p.m, p.k, most_values)]
        for part in parts:
            launch(steps, part, config)


@functools.lru_cache(maxsize=1024)
def _best_prepared(p: Problem, gpu: Gpu) -> Config:
    prepared = (config for config in SM90.configs_for(p, gpu) if config.prepared)
    return min(prepared, key=lambda config: microseconds(config, p, gpu))


def launch(steps: Steps, call: Call, config: Config) -> None:
    p, gpu = call.problem, gpu_of(steps.device)
    assert gpu is not None
    abi.launch(
        steps,
        config.kernel(p.activations),
        call,
        may_want_workspace=config.prepared or config.streamed or config.assisted,
        split=config.split,
        streamed=config.streamed,
        assisted_chunks=assisted_chunks(config, p, gpu),
        unrounded=abi.unrounded_type(call),
    )


def _can_fuse(call: Call) -> bool:
    residual = call.epilogue.residual
    if residual is None:
        return True
    in_pairs = residual.shape[2] % 2 == 0 and has_aligned_rows(
        residual, 2 * residual.element_size()
    )
    return in_pairs and residual.stride(1) < 2**32


_TILES = {(rows, n, prepared) for (rows, prepared), times in _CHUNK_TIMES.items() for n in times}
SM90 = Sm90(
    "sm90",
    [
        config
        for tile in sorted({*_TILES, *_RETIRED_FOR_16_BITS}, key=lambda t: (t[2], *t))
        for config in Config.schedules_of(*tile)
    ],
)
