"""What release 0.2.0 wrote still opens, and gives the results that it gave then.

The files in data/released/0.2.0 were written by that release. Never write them again.
"""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import nvfp4_cutlass as nv
from nvfp4_cutlass.dispatch import selection, tables
from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.kernels.base.call import Problem
from nvfp4_cutlass.nn.embedding import QuantizedEmbedding
from nvfp4_cutlass.nn.fp8 import FP8Linear
from nvfp4_cutlass.runtime.device import Gpu
from tests.support.oracle import filled
from tests.support.paths import DATA

FILES = DATA / "released" / "0.2.0"
EXPECTED = load_file(FILES / "expected.safetensors")
INPUTS = {
    "linear": ["x"],
    "fp8": ["x"],
    "embedding": ["ids"],
    "experts": ["x", "topk_ids", "topk_weights"],
}
# A pickled model holds transformers' private attributes, which change between its releases.
PICKLED_WITH_TRANSFORMERS = "5.27."


def assert_runs_as_before(name, layer):
    torch.testing.assert_close(layer(*[EXPECTED[key] for key in INPUTS[name]]), EXPECTED[name])


def assert_predicts_as_before(model):
    torch.testing.assert_close(model(EXPECTED["ids"]).logits, EXPECTED["model"])


def unpickled_with_transformers(file):
    if not pytest.importorskip("transformers").__version__.startswith(PICKLED_WITH_TRANSFORMERS):
        pytest.skip(f"{file} was pickled with transformers {PICKLED_WITH_TRANSFORMERS}x")
    return torch.load(FILES / file, weights_only=False)


def blank_layer(name):
    if name == "linear":
        weight = filled((16, 32), "cpu")
        return nv.NVFP4Linear(weight, torch.zeros(16), activations="nvfp4")
    if name == "fp8":
        weight = FP8Tensor(torch.zeros(16, 32, dtype=torch.uint8), torch.ones(16, 1))
        return FP8Linear(weight, torch.nn.Parameter(torch.zeros(16)))
    if name == "embedding":
        return QuantizedEmbedding(filled((32, 16), "cpu"), multiplier=2.0).float()
    shapes = {"gate": (2, 16, 32), "up": (2, 16, 32), "down": (2, 32, 16)}
    return nv.NVFP4Experts(
        *[filled(shape, "cpu") for shape in shapes.values()],
        activation=nv.ClampedSwiGLU(1.5, 3.0),
        activations="nvfp4",
        **{f"{side}_bias": torch.zeros(shape[:2]) for side, shape in shapes.items()},
    )


@pytest.mark.parametrize("name", INPUTS)
def test_a_pickled_layer(name):
    layer = torch.load(FILES / "layers.pt", weights_only=False)[name]
    assert_runs_as_before(name, layer)
    state = torch.load(FILES / "state_dicts.pt")[name]
    torch.testing.assert_close(dict(layer.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("name", INPUTS)
def test_a_layer_s_state_dict(name):
    layer = blank_layer(name)
    layer.load_state_dict(torch.load(FILES / "state_dicts.pt")[name])
    assert_runs_as_before(name, layer)


@pytest.mark.parametrize("file", ["layers.pt", "optimized_model.pt", "unfused_block.pt"])
def test_our_names_in_a_pickle_exist_whatever_the_version_of_transformers(file):
    pytest.importorskip("transformers")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(FILES / file)
    ours = [name.rsplit(".", 1) for name in names if name.startswith("nvfp4_cutlass.")]
    find = pickle.Unpickler(io.BytesIO()).find_class
    assert len(ours) >= 5 and all(find(module, name).__name__ == name for module, name in ours)


def test_a_pickle_can_name_a_moved_module_before_the_package_is_imported():
    pytest.importorskip("transformers")
    pickled = b"cnvfp4_cutlass.integrations.generation.hooks\nHooks\n."
    code = f"import pickle; print(pickle.loads({pickled!r}).__module__)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["nvfp4_cutlass.generation.hooks"]


@pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
def test_a_pickled_model_that_was_optimized(tmp_path):
    model = unpickled_with_transformers("optimized_model.pt")
    assert_predicts_as_before(model)
    tokens = model.generate(EXPECTED["ids"], max_new_tokens=1, do_sample=False)
    assert tokens[0, -1] == EXPECTED["model"][0, -1].argmax()
    nv.save_pretrained(model, tmp_path)
    assert_predicts_as_before(nv.from_pretrained(tmp_path, device="cpu", activations="checkpoint"))


def test_pickled_experts_that_no_fused_kernel_runs():
    block = unpickled_with_transformers("unfused_block.pt")
    torch.testing.assert_close(block(EXPECTED["x"])[0], EXPECTED["unfused_block"])


@pytest.mark.parametrize("folder", ["checkpoint", "saved_by_the_model"])
def test_a_checkpoint_and_its_model_s_state_dict(folder):
    pytest.importorskip("transformers")
    model = nv.from_pretrained(FILES / folder, device="cpu", activations="checkpoint")
    assert_predicts_as_before(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_data", "_fp8")):
            tensor.zero_()
    model.load_state_dict(torch.load(FILES / "model_state_dict.pt"))
    assert_predicts_as_before(model)


@pytest.mark.parametrize(
    ("m", "activations", "groups", "config"),
    [
        (256, "bf16", 8, "128x32_grouped"),
        (64, "nvfp4", 8, "128x32_grouped"),
        (64, "bf16", 0, "64x64_assisted"),
    ],
)
def test_a_tuning_table(monkeypatch, m, activations, groups, config):
    monkeypatch.setattr(tables, "path_for", lambda gpu: FILES / "tuning_table.json")
    problem = Problem(m, 4096, 4096, 1, activations).in_groups(groups)
    assert next(selection.ranked(problem, Gpu(90, 132, "H100"))).config == config
