"""One way for a backend to divide a problem."""

from dataclasses import dataclass

from .call import Problem


@dataclass(frozen=True)
class Config:
    """A block computes `rows` weight rows x `tokens` tokens, with K divided `k_split` ways."""

    name: str
    rows: int = 0
    tokens: int = 0
    k_split: int = 1
    cluster: tuple[int, int] = (1, 1)  # along CUTLASS's M and N
    swapped: bool = False  # the weights lie along CUTLASS's M
    depth: int = 0  # values of K in one stage of a CUTLASS or Triton pipeline
    prepared: bool = False  # a first launch rearranges the activations

    def tile_count(self, p: Problem) -> int:
        return p.batch * -(-p.n // self.rows) * -(-p.m // self.tokens)
