"""Defines the activation functions, for cpp/common/fusion.cuh and in plain PyTorch."""

import math
import numbers
from dataclasses import dataclass

import torch

from ..formats.dtypes import kind_of

CURVES = ("none", "sigmoid", "erf", "relu2")  # the values of Curve


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The activation (clamp(up, -limit, limit) + up_offset) * g * sigmoid(alpha * g).

    g is min(gate, limit), and up_offset is 0 or 1. The defaults are gpt-oss's. With alpha=1 and
    up_offset=0, it is the clamped SiLU of DeepSeek-V4 and GLM-5.3.
    """

    alpha: float = 1.702
    limit: float = 7.0
    up_offset: float = 1.0

    def __post_init__(self) -> None:
        for name, value in (("alpha", self.alpha), ("limit", self.limit)):
            if not isinstance(value, (float, numbers.Real)):
                raise TypeError(f"{name} must be a number, got {kind_of(value)}")
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"alpha must be positive and finite, got {self.alpha}")
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, got {self.limit}")
        if self.up_offset not in (0, 1):
            raise ValueError(f"up_offset must be 0 or 1, got {self.up_offset!r}")


@dataclass(frozen=True)
class Activation:
    """Computes an activation. The fields shape the curve g * sigmoid(linear * g + cubic * g^3)."""

    curve: str
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0

    def __call__(self, gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        g = gate.clamp(max=self.limit)
        value = g * self._share(g)
        return value if up is None else value * self._factor(up)

    def slopes(
        self, gate: torch.Tensor, up: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the derivatives with respect to the gate and to `up`."""
        g = gate.clamp(max=self.limit)
        share = self._share(g)
        if self.curve == "sigmoid":
            rise = share * (1 - share) * (self.linear + 3 * self.cubic * g * g)
        else:
            rise = torch.exp(-g * g / 2) / math.sqrt(2 * math.pi) if self.curve == "erf" else g > 0
        slope = (share + g * rise) * (gate <= self.limit)
        if up is None:
            return slope, None
        return slope * self._factor(up), g * share * (up.abs() <= self.limit)

    def _factor(self, up: torch.Tensor) -> torch.Tensor:
        return up.clamp(-self.limit, self.limit) + self.up_offset

    def _share(self, g: torch.Tensor) -> torch.Tensor:
        """Returns what the curve multiplies the clamped gate by."""
        if self.curve == "sigmoid":
            return torch.sigmoid(g * (self.linear + self.cubic * g * g))
        return torch.special.ndtr(g) if self.curve == "erf" else g.relu()


_TANH = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 x)
NAMED = {
    "silu": Activation("sigmoid"),
    "gelu": Activation("erf"),
    "gelu_tanh": Activation("sigmoid", _TANH, _TANH * 0.044715),
    "relu2": Activation("relu2"),
}


def as_options(activation: object, gated: bool = True) -> tuple[str, float, float]:
    """Checks the user's activation, and returns it in a form that an operator's schema holds."""
    if isinstance(activation, ClampedSwiGLU):
        if not gated:
            raise ValueError("activation ClampedSwiGLU needs a gate, but gate is None")
        name = "clamped" if activation.up_offset else "clamped_without_offset"
        return name, float(activation.alpha), float(activation.limit)
    if not isinstance(activation, str) or activation not in NAMED:
        names = ", ".join(map(repr, NAMED))
        raise ValueError(f"activation must be {names} or a ClampedSwiGLU, got {activation!r}")
    return activation, 0.0, 0.0


def from_options(name: str, alpha: float, limit: float) -> Activation:
    if name in NAMED:
        return NAMED[name]
    return Activation("sigmoid", alpha, 0.0, limit, up_offset=float(name == "clamped"))
