"""Check, then time, GEMM and GEMV on this GPU beside other libraries."""

import argparse
import dataclasses
import importlib.util
import json
from pathlib import Path

import torch

from ..bench import plot, report
from ..bench.cases import SUITES
from ..bench.measure import Settings, measure
from ..formats.scale_layout import LAYOUTS
from ..kernels import BACKENDS
from ..kernels.call import GPU_ACTIVATIONS, Problem
from ..runtime.device import required_gpu
from ..tuning.builds import build_for
from .options import sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--suite",
        choices=SUITES,
        default="nvfp4",
        help="nvfp4: six NVFP4 x NVFP4 shapes (default); grid: five layers at ten sizes of M",
    )
    what.add_argument(
        "--shape",
        action="extend",
        nargs="+",
        type=sizes("MxNxK or MxNxKxL", (3, 4), k_position=2),
        metavar="MxNxK[xL]",
        help="shapes of your own; M = 1 is a GEMV",
    )
    parser.add_argument(
        "--activations", choices=GPU_ACTIVATIONS, help="default: the suite's, or nvfp4"
    )
    parser.add_argument("--layout", choices=LAYOUTS, default="linear", help="of the scales")
    parser.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    parser.add_argument("--config", help="one of the backend's configurations")
    parser.add_argument("--no-humming", action="store_true", help="skip it even if installed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them as .svg or .png")


def run(arguments: argparse.Namespace) -> int:
    problems = SUITES[arguments.suite]
    if arguments.shape:
        problems = [
            Problem(m, n, k, max(rest, default=1), "nvfp4") for m, n, k, *rest in arguments.shape
        ]
    if arguments.activations:
        problems = [dataclasses.replace(p, activations=arguments.activations) for p in problems]
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.absolute().parent.is_dir():
            raise ValueError(f"the folder of {path} does not exist")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    device = required_gpu()
    settings = Settings(
        arguments.layout, arguments.backend, arguments.config, not arguments.no_humming
    )
    build_for(problems, device, settings.backend, settings.config)

    gpu_name = torch.cuda.get_device_name(device)
    print(f"{gpu_name}, torch {torch.__version__}, {settings.layout} scales")
    print(report.LEGEND, report.HEADER, sep="\n\n", flush=True)
    measurements = []
    for measurement in measure(problems, settings, device):
        print(report.row(measurement), flush=True)
        measurements.append(measurement)
    if arguments.json:
        document = report.as_json(measurements, settings, gpu_name)
        arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    if arguments.plot:
        plot.draw(measurements, gpu_name, arguments.plot)
    return 0
