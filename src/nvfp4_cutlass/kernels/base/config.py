"""A configuration is one way to divide a problem. Each family adds the fields that it varies."""

from dataclasses import dataclass

from ...runtime.memory import ceil_div
from .call import Problem


@dataclass(frozen=True)
class Config:
    name: str

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """Returns the tokens and weight rows that one cluster covers, or a guess for a library."""
        return 64, 128


@dataclass(frozen=True)
class Tiled(Config):
    """Each CTA computes `rows` weight rows x `tokens` tokens."""

    rows: int
    tokens: int

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.tokens, self.rows

    @property
    def listed_tokens(self) -> int:
        """Returns how many tokens one entry in the table of tiles covers; see routing.py."""
        return self.tokens

    def tile_count(self, p: Problem) -> int:
        return p.batch * ceil_div(p.weight_rows, self.rows) * ceil_div(p.m, self.tokens)
