"""Stands in for a quantized weight while diffusers renames and splits a single file's tensors.

diffusers has a converter for each model, which expects floats. It gets the rows' numbers instead,
so its result tells which stored rows each layer takes, and no weight is read or expanded.
"""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from ...checkpoint.files import Checkpoint
from ...checkpoint.statistics import is_calibration
from ...checkpoint.survey import Stored, is_loader_guard
from ...runtime.torch_private import pytree

_MARK = -1  # The second column holds this, and loses it if values or columns are changed.


class StandIn:
    """Behaves like the matrix [N, K] in any operation that only moves whole rows."""

    def __init__(self, source: "Matrix", numbers: torch.Tensor) -> None:
        self.source, self._numbers = source, numbers
        self.shape = torch.Size((*numbers.shape[:-1], source.columns))

    def rows(self) -> torch.Tensor | None:
        """Returns which stored rows it has, or None if it has all of them in their order."""
        rows = self._numbers[..., 0].flatten()
        return None if torch.equal(rows, torch.arange(self.source.rows, device="cpu")) else rows

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        """Runs the function on the numbers, and on a meta tensor that shows the true shape."""
        given = (args, keywords or {})
        sources = {each.source for each in pytree.tree_leaves(given) if isinstance(each, cls)}
        source = sources.pop()

        def run(convert: Callable[["StandIn"], torch.Tensor]) -> Any:
            args, keywords = pytree.tree_map_only(cls, convert, given)
            return function(*args, **keywords)

        refusal = ValueError(
            f"{source.stored.where}: it is quantized, but diffusers does more than split or "
            f"reorder its rows ({getattr(function, '__name__', function)}), which is not supported"
        )
        try:
            outlines = run(lambda each: torch.empty(each.shape, device="meta"))
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"{source.stored.where}: diffusers expects another shape of it: {error}"
            ) from None
        if not any(map(torch.is_tensor, pytree.tree_leaves(outlines))):
            return outlines  # It asked for a size.
        try:
            results = run(lambda each: each._numbers)
        except (RuntimeError, IndexError):
            raise refusal from None
        pairs = zip(pytree.tree_leaves(outlines), pytree.tree_leaves(results), strict=False)
        if sources or not all(_has_whole_rows(*pair, source.columns) for pair in pairs):
            raise refusal
        return pytree.tree_map_only(torch.Tensor, functools.partial(StandIn, source), results)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if not callable(attribute := getattr(torch.Tensor, name)):
            return self.__torch_function__(lambda tensor: getattr(tensor, name), (), (self,))
        return lambda *args, **named: self.__torch_function__(attribute, (), (self, *args), named)

    def __getitem__(self, index: Any) -> Any:
        return self.__torch_function__(torch.Tensor.__getitem__, (), (self, index))


class Matrix:
    """Describes a stored weight, with the shape that its values have."""

    def __init__(self, stored: Stored, shape: Sequence[int]) -> None:
        self.stored, (self.rows, self.columns) = stored, shape

    def stand_in(self) -> StandIn:
        numbers = torch.arange(self.rows, device="cpu")
        return StandIn(self, torch.stack([numbers, torch.full_like(numbers, _MARK)], -1))


def _has_whole_rows(outline: torch.Tensor, numbers: torch.Tensor, columns: int) -> bool:
    if outline.shape[-1:] != (columns,) or numbers.shape != (*outline.shape[:-1], 2):
        return False
    return numbers.dtype == torch.int64 and bool((numbers[..., 1] == _MARK).all())


def as_if_float(
    checkpoint: Checkpoint,
    shapes: Mapping[Stored, Sequence[int]],
    get_float: Callable[[str], torch.Tensor],
    needed: Container[str] = (),
) -> dict[str, Any]:
    """Returns the state dict that the checkpoint would have without quantization.

    Args:
        shapes: of the values of each quantized weight, which gets a stand-in.
        needed: keys to keep, even if they look like the calibration of activations.
    """
    entries = checkpoint.entries
    parts = {key for stored in shapes for part, key in stored.keys.items() if part != "bias"}
    state: dict[str, Any] = {
        f"{stored.name}.weight": Matrix(stored, shape).stand_in()
        for stored, shape in shapes.items()
    }
    for key, entry in entries.items():
        weight = entries.get(f"{key.rpartition('.')[0]}.weight")
        is_unused = is_calibration(key, entry.shape, weight.shape if weight else ())
        is_unused |= key.endswith((".comfy_attention.config", ".comfy_quant"))
        if key not in parts and not is_loader_guard(entry) and (key in needed or not is_unused):
            state[key] = get_float(key)
    return state
