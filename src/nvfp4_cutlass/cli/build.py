"""Compile every kernel for an architecture into the cache. Needs no GPU."""

import argparse

from .. import jit
from ..bench.peers import READ_ONLY
from ..gpu import TYPICAL_SM_COUNT, default_device, gpu_of, named_gpu
from ..jit import cache
from ..kernels.call import GPU_ACTIVATIONS
from ..planning import specs_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    known = ", ".join(f"sm_{arch}" for arch in TYPICAL_SM_COUNT)
    parser.add_argument(
        "--arch", action="extend", nargs="+", help=f"any of {known} (default: this GPU's)"
    )
    parser.add_argument(
        "--activations",
        action="extend",
        nargs="+",
        choices=GPU_ACTIVATIONS,
        help="only the kernels for these activations (default: all)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.arch:
        gpus = [named_gpu(arch) for arch in arguments.arch]
    elif present := gpu_of(default_device()):
        gpus = [present]
    else:
        raise ValueError("there is no GPU here, so name an architecture, such as --arch sm_90")
    kinds = tuple(arguments.activations or GPU_ACTIVATIONS)
    specs = {
        spec: None for gpu in gpus for spec in (*specs_for(gpu, kinds), READ_ONLY.spec(gpu.target))
    }
    # A stand-in folder would vanish with this process.
    if (reason := cache.why_unwritable(cache.root())) and not all(map(cache.find, specs)):
        raise OSError(f"cannot use the kernel cache {cache.root()}: {reason}. {cache.REMEDY}")
    jit.ensure_built(list(specs))
    print(f"{len(specs)} kernels are ready in {cache.root()}")
    return 0
