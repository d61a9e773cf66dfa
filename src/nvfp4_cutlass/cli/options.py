"""Holds the options that several commands share."""

import argparse
import re
from collections.abc import Callable

from ..formats.codes import BLOCK


def sizes(form: str, counts: tuple[int, ...], **in_blocks: int) -> Callable[[str], tuple[int, ...]]:
    """Returns an argparse type for text such as 128x4096x4096.

    `in_blocks` gives the positions of the sizes that must be multiples of 16.
    """

    def parse(text: str) -> tuple[int, ...]:
        parts = re.split("[xX,]", text)
        if len(parts) not in counts or not all(p.isdecimal() and int(p) > 0 for p in parts):
            raise argparse.ArgumentTypeError(f"expected {form}, all positive; got {text!r}")
        for name, at in in_blocks.items():
            if int(parts[at]) % BLOCK:
                raise argparse.ArgumentTypeError(
                    f"{name} must be a multiple of 16, got {parts[at]}"
                )
        return tuple(map(int, parts))

    return parse
