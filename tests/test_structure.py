"""The package's layers, and its use of torch's private names."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime import torch_private
from tests.support.paths import ROOT

PACKAGE = Path(nv.__file__).parent
SOURCES = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE]
# Each may import those before it.
LAYERS = [
    "errors", "jit", "runtime", "formats", "kernels", "dispatch", "tuning", "ops", "nn",
    "checkpoint", "integrations", "models", "generation", "bench", "cli",
]  # fmt: skip


def imported_names(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*package[: len(package) + 1 - node.level], *filter(None, [node.module])]
            yield from filter(None, [".".join(base)])
            yield from (".".join([*base, alias.name]) for alias in node.names)


def test_imports_point_one_way():
    seen = {
        (path.relative_to(PACKAGE).parts[0], layer)
        for path in SOURCES
        for layer in (name.partition(".")[0] for name in imported_names(path))
        if layer != "__version__"
    }
    assert ("ops", "dispatch") in seen
    assert [(by, of) for by, of in seen if LAYERS.index(of) > LAYERS.index(by)] == []
    assert not any(re.search(r"(?m)^\s*(from|import) nvfp4", p.read_text()) for p in SOURCES)


def test_no_test_module_imports_another():
    pattern = re.compile(r"(?m)^\s*(from|import) [\w.]*\b(test_\w+|conftest)\b")
    modules = list((ROOT / "tests").rglob("*.py"))
    assert Path(__file__) in modules
    assert [path.name for path in modules if pattern.search(path.read_text())] == []


def test_private_names_of_torch_stay_in_one_module():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._(?!_)")
    users = [path.name for path in SOURCES if private.search(path.read_text())]
    assert users == ["torch_private.py"]


WITHOUT_PRIVATE_NAMES = """
import functools, warnings, torch
reduce = functools.reduce
def without_private_names(function, *args):
    if function is getattr and args[-1] is torch and args[0][0] != "utils":
        raise AttributeError
    return reduce(function, *args)
functools.reduce = without_private_names
import nvfp4_cutlass as nv
functools.reduce = reduce
x = torch.full((3, 64), 6.0, dtype=torch.float16, device=DEVICE)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    weights = nv.quantize(x[:2], 1.0, layout="blocked")
    layer = nv.NVFP4Linear(weights, activations="nvfp4", input_scale=1.0)
    layer.load_state_dict(layer.state_dict())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    for _ in range(2):
        assert (layer(x) == 36 * 64).all() and (nv.gemm(x, weights) == 36 * 64).all()
(warning,) = [w for w in caught if w.category is nv.PerformanceWarning]
assert "lacks" in str(warning.message) and "_len_torch_dispatch_stack" in str(warning.message)
"""


def test_a_torch_without_its_private_names_is_slower_and_says_so(device):
    code = f"DEVICE = {device.type!r}{WITHOUT_PRIVATE_NAMES}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_public_scaled_mm_is_given_what_it_documents(monkeypatch):
    if not hasattr(torch.nn.functional, "scaled_mm"):
        pytest.skip("needs a later torch")
    monkeypatch.setattr(torch_private, "_scaled_mm", None)
    a, b = (torch.empty(n, 32, dtype=torch.float4_e2m1fn_x2, device="meta") for n in (128, 256))
    scales = [torch.empty(n * 4, dtype=torch.float8_e4m3fn, device="meta") for n in (128, 256)]
    out = torch.empty(128, 256, device="meta")
    torch_private.nvfp4_scaled_mm(a, b.t(), *scales, out)
    with pytest.raises((ValueError, RuntimeError)):  # so torch does check them
        torch_private.nvfp4_scaled_mm(a, b.t(), *reversed(scales), out)


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in SOURCES}
    imports = {name: set(imported_names(path)) & set(modules) for name, path in modules.items()}
    assert "formats.indexing" in imports["formats.tensor"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError
