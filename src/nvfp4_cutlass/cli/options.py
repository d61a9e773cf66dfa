"""What several commands share."""

import argparse
import re
from collections.abc import Callable

from ..formats.codes import BLOCK


def sizes(form: str, counts: tuple[int, ...], k_position: int) -> Callable[[str], tuple[int, ...]]:
    """An argparse type for text such as 128x4096x4096."""

    def parse(text: str) -> tuple[int, ...]:
        parts = re.split("[xX,]", text)
        if len(parts) not in counts or not all(p.isdecimal() and int(p) > 0 for p in parts):
            raise argparse.ArgumentTypeError(f"expected {form}, all positive; got {text!r}")
        if int(parts[k_position]) % BLOCK:
            raise argparse.ArgumentTypeError(f"K must be a multiple of 16, got {parts[k_position]}")
        return tuple(map(int, parts))

    return parse
