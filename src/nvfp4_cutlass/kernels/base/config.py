"""One way for a backend to divide a problem. Each family adds the fields that it varies."""

from dataclasses import dataclass

from ...runtime.memory import ceil_div
from .call import Problem


@dataclass(frozen=True)
class Config:
    name: str

    @property
    def reach(self) -> tuple[int, int]:
        """The tokens and weight rows of the blocks that work together; a guess for a library's."""
        return 64, 128


@dataclass(frozen=True)
class Tiled(Config):
    """A block computes `rows` weight rows x `tokens` tokens."""

    rows: int
    tokens: int

    @property
    def reach(self) -> tuple[int, int]:
        return self.tokens, self.rows

    @property
    def listed_tokens(self) -> int:
        """Of a tile in the table of groups; see routing.py."""
        return self.tokens

    def tile_count(self, p: Problem) -> int:
        return p.batch * ceil_div(p.weight_rows, self.rows) * ceil_div(p.m, self.tokens)
