"""Collects all the reasons why a checkpoint cannot be loaded, or a model saved, into one error."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_MOST_CAUSES = 20


def some_of(names: Iterable[str], shown: int = 3) -> str:
    listed = list(names)
    more = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return "; ".join(listed[:shown]) + more


class Refusals:
    def __init__(self, folder: Path | str, verb: str = "load") -> None:
        self._heading = f"cannot {verb} {folder}:"
        self._general: list[str] = []
        self._layers_by_cause: dict[str, list[str]] = defaultdict(list)

    def add(self, *causes: str) -> None:
        self._general += causes

    def add_layer(self, where: str, cause: object) -> None:
        self._layers_by_cause[str(cause)].append(where)

    def raise_if_any(self) -> None:
        lines = self._general + [
            f"{where}: {cause}" + (f" (and {len(others)} more like it)" if others else "")
            for cause, (where, *others) in self._layers_by_cause.items()
        ]
        if len(lines) > _MOST_CAUSES:
            lines[_MOST_CAUSES:] = [f"and {len(lines) - _MOST_CAUSES} more"]
        if lines:
            raise ValueError("\n  ".join([self._heading, *lines])) from None
