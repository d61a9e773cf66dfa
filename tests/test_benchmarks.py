"""The scripts in benchmarks/ still run, at a tiny size on the CPU. Nothing here is timed."""

import importlib
import re
import sys
from unittest.mock import Mock

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.bench import cases, eight_bit, expert_cases, humming, marlin, peers, stand_in
from nvfp4_cutlass.cli import bench, main
from nvfp4_cutlass.dispatch import first_use
from nvfp4_cutlass.kernels.base.call import Problem
from nvfp4_cutlass.runtime import planner
from nvfp4_cutlass.runtime.device import Gpu, gpu_of
from nvfp4_cutlass.tuning import timer
from tests.support import faulty
from tests.support.paths import ROOT

transformers = pytest.importorskip("transformers")
from tests.support.exports import byte_tokenizer  # noqa: E402

FOLDER = ROOT / "benchmarks"
NAMES = sorted(file.stem for file in FOLDER.glob("*.py"))


@pytest.fixture
def script(monkeypatch):
    """script(name, **constants) imports a benchmark as its command would, with other constants."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["benchmark"])

    def imported(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    yield imported
    for name in NAMES:
        sys.modules.pop(name, None)


@pytest.fixture
def tiny_model(script, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    tokenizer = byte_tokenizer()
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = script("texts", MODEL=str(tmp_path), LICENCE=ROOT / "LICENSE", LENGTH=32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "topics", dict(sorted(texts.topics.items())[:4]))
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture
def results(monkeypatch):
    """Calls each contender once in place of timing it, and lists what they return."""
    returned = []

    def time_calls(contenders, count):
        returned.extend(call(count - 1) for call in contenders.values())
        return dict.fromkeys(contenders, 1.0)

    monkeypatch.setattr(timer, "time_calls", time_calls)
    monkeypatch.setattr(timer, "copies_for", lambda size: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "no GPU")
    return returned


def on_the_cpu():
    return torch.device("cpu")


@pytest.mark.parametrize("name", sorted({*NAMES} - {"texts"}))
def test_importing_runs_nothing(script, capsys, monkeypatch, name):
    for part in ("", ".modifiers.gptq", ".modifiers.quantization"):  # It is no dependency of ours.
        monkeypatch.setitem(sys.modules, f"llmcompressor{part}", Mock())
    if name in ("merging", "fine_tuning"):
        pytest.importorskip("peft")
    if name == "diffusion":
        pytest.importorskip("diffusers")
    module = script(name)
    assert (
        name in ("model_shapes", "wall_clock") or callable(module.main)
    ) and not capsys.readouterr().out


def test_perplexity(script, tiny_model, capsys):
    script("perplexity").main()
    _, floats, *rows = [line.split(" | ")[1:-1] for line in capsys.readouterr().out.splitlines()]
    assert floats[0] == "16-bit" and float(floats[-1]) == 0
    assert len(rows) == 6 and all(0 < float(row[-1]) < 0.05 for row in rows)


def test_rounding(script, tiny_model, capsys):
    rounding = script("rounding")
    rounding.main()
    rows = [line.split(" | ")[2:4] for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 5 and float(rows[0][0]) == 0 < float(rows[0][1])
    x = torch.randn(64, 256)
    errors = [(of_input(x) - x).norm() / x.norm() for of_input, _ in rounding.SIMULATED.values()]
    assert errors == pytest.approx([0.095, 0.026, 0.0067, 0.009], rel=0.1)


@pytest.mark.filterwarnings("ignore:generate.. is not sped up")
def test_prompt_lookup(script, tiny_model, capsys):
    assert script("prompt_lookup").measure(script("texts").MODEL, 8) > 0
    assert re.search(r"takes \d+% of its 4-token phrases", capsys.readouterr().out)


def test_calibration_size(script, tiny_model, capsys):
    script("calibration_size", COUNTS=(1, 128)).main()
    assert len(re.findall(r": KL \d\.\d+", capsys.readouterr().out)) == 5


def test_merging(script, tiny_model, capsys, monkeypatch):
    pytest.importorskip("peft")
    merging = script("merging", STOPS=(2,), LENGTH=8)
    monkeypatch.setattr(merging.merge_loss, "MOST_LOSS", 0.5)  # The script overwrites this.
    merging.main()
    rows = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == 2 and all(len(re.findall(r"\| \d+%", row)) == 4 for row in rows)


def test_fine_tuning(script, results, capsys, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**30)
    shared = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_key_value_heads": 2}
    benchmark = script("fine_tuning", required_gpu=on_the_cpu, SHARED=shared, BATCH=(1, 4), RANK=1)
    experts = benchmark.EXPERTS | sizes | {"num_experts": 8}
    script("fine_tuning", CASES=[("tiny", experts, "all-linear")], ROUNDS=1, gc=Mock()).main()
    # Attention, the router, gate and up at twice the rank, and down have these, in both models.
    trained = 4 * 64 + 40 + 8 * 2 * 64 + 8 * 48
    assert f"| tiny | all-linear | {trained:,} | " in capsys.readouterr().out


def test_fp8(script, results):
    script("fp8", required_gpu=on_the_cpu, LAYERS=[(128, 256)], BANDS=[(3,)]).main()
    assert [result.shape for result in results] == [(3, 128)] * 3


def test_layer_modes(script, results):
    script("layer_modes", required_gpu=on_the_cpu, SIZE=64, TOKENS=[3]).main()
    assert [result.shape for result in results] == [(3, 64)] * 3


def test_conversions(script, results):
    script("conversions", required_gpu=on_the_cpu, SCALES=(128, 4), SIZE=128).main()
    assert len(results) == 16 and torch.equal(results[0].sort()[0], results[2].flatten().sort()[0])


def test_fp4_cores(script, results, capsys):
    script("fp4_cores", required_gpu=on_the_cpu, LAYERS=[(32, 64)], TOKENS=[5]).main()
    assert {tuple(result.shape) for result in results} == {(5, 32), (5, 64)}
    assert "W4A4 experts" in capsys.readouterr().out


def test_gpumode(script, results):
    dual, group = {((130,), 128, 256): 1.0}, {((40, 130), 128, 256): 1.0}
    script("gpumode", required_gpu=on_the_cpu, DUAL=dual, GROUP=group).main()
    assert results[0].shape == (130, 128, 1) and len(results[1]) == 2


def test_diffusion(script, results, capsys, monkeypatch):
    pytest.importorskip("diffusers")
    for name in (
        "synchronize",
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    diffusion = script("diffusion", required_gpu=on_the_cpu, HEADS=1, TEXT_TOKENS=4)
    sys.argv += ["--blocks", "1", "1", "--pixels", "32", "--steps", "1"]
    diffusion.main()
    assert len(re.findall(r"\| [01]\.\d\d% \|", capsys.readouterr().out)) == 4


def test_the_stand_in_selects_as_the_older_gpu_and_then_stops(results, pretend, monkeypatch):
    gpu = pretend(90, sm_count=2)
    # A stand-in builds PTX alone, which the emulator reads from a build for that architecture.
    monkeypatch.setattr(Gpu, "target", "sm_80")
    monkeypatch.setattr(first_use, "TESTED_ARCHS", {80, 90})
    monkeypatch.setattr(
        humming, "Humming", lambda w, copies, dtype, *_: AsHumming(w, copies, dtype)
    )
    monkeypatch.setattr(stand_in, "TOKENS", [32])
    with stand_in.posing_as(80, gpu.device):
        (cell,) = stand_in.products(128, 8192, 80, gpu.device)
    assert gpu.launches[-1].startswith("sm80-bf16") and "32x128x8192 sm80" in stand_in.row(cell)
    assert gpu_of(gpu.device).arch == 90
    cells = [cell._replace(peer=2.0), cell._replace(peer=8.0)]
    assert list(stand_in.summary(cells))[2].split()[-3:] == ["4.00", "(2.00)", "-"]
    cells[0] = cells[0]._replace(marlin=3 * cells[0].ours)
    assert list(stand_in.summary(cells))[3].split()[-4:] == ["Marlin", "3.00", "(3.00)", "-"]


def test_marlin_s_repacking_cannot_change_the_shared_weights():
    weights = nv.quantize(torch.randn(64, 64))
    before = weights.dequantize()
    for parameter in marlin._layer_with(weights, torch.bfloat16).parameters():
        parameter.view(torch.uint8).zero_()
    assert torch.equal(weights.dequantize(), before)


def test_the_8bit_suite_checks_each_contender_and_sums_up(results, monkeypatch, capsys):
    toy = faulty.install_rounding(monkeypatch)
    monkeypatch.setattr(bench, "required_gpu", on_the_cpu)
    monkeypatch.setattr(bench, "build_for", lambda *_: None)
    monkeypatch.setattr(peers, "read_only", lambda *_: None)
    problems = [Problem(m, 32, 64, 1, "bf16", may_round=True) for m in (96, 512)]
    monkeypatch.setitem(cases.SUITES, "8bit", problems)
    monkeypatch.setattr(expert_cases, "MODELS", [expert_cases.ExpertShape("tiny", 2, 1, 256, 256)])
    monkeypatch.setattr(eight_bit, "EXPERT_TOKENS", [1024])
    times = {"ours": 2.0, "exact": 2.5, "cublas": 3.0, "cublas_fp8": 1.0}
    monkeypatch.setattr(timer, "time_calls", lambda calls, _: {name: times[name] for name in calls})
    assert main(["bench", "--suite", "8bit"]) == 0
    *_, many, fp8, some, experts, count, worst = capsys.readouterr().out.splitlines()
    means = [line.split()[-2] for line in (many, fp8, some, experts)]
    assert means == ["1.50", "3.00", "1.25", "1.25"]
    assert count.startswith("3 of 3 cells round") and "96x32x64x1: 1.25" in worst
    monkeypatch.setattr(toy, "run", lambda call: call.out.zero_())
    planner.forget_plans()
    for what in (["--shape", "96x32x64"], ["--experts", "2x1x32x32"]):
        assert main(["bench", *what, "--activations", "8bit"]) == 1
        assert "wrong" in capsys.readouterr().err


class AsHumming(peers.Cublas):
    def contenders(self, x):
        return {"humming": super().contenders(x)["cublas"]}
