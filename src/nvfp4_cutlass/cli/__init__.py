"""The nvfp4-cutlass command."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, build, doctor, inspect, quantize, tune

_COMMANDS = {
    "doctor": doctor,
    "build": build,
    "bench": bench,
    "tune": tune,
    "quantize": quantize,
    "inspect": inspect,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nvfp4-cutlass", description="NVFP4 GEMM and GEMV")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except (RuntimeError, ValueError, OSError, ImportError) as error:
        print(f"nvfp4-cutlass {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
