"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

import nvfp4_cutlass as nv
from nvfp4_cutlass.cli import main
from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "third_party" / "README.md"])


def run_code_of(page, which=slice(None)):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[which]:
        exec(code, names)
    return names


@pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
def test_the_readme_s_model(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.chdir(tmp_path)
    command = re.search(r"nvfp4-cutlass (quantize .*)", (ROOT / "README.md").read_text())[1].split()
    # A folder of that name stands before the Hub's model.
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        eos_token_id=None,
        num_attention_heads=2,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(command[1])
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(command[1])
    assert main(command) == 0
    capsys.readouterr()
    model = run_code_of("README.md", slice(1))["model"]
    assert isinstance(model.model.layers[0].mlp.up_proj, nv.NVFP4Linear)
    assert len(capsys.readouterr().out.split()) == 5 + 16


def test_the_readme_s_products():
    names = run_code_of("README.md", slice(1, None))
    exact = names["x"].float() @ names["weights"].dequantize().T
    for name, expected, tolerance in (
        ("y", exact, 0.01),
        ("z", exact, 0.15),
        ("v", exact[0], 0.01),
    ):
        assert (names[name] - expected).norm() < tolerance * expected.norm()


def test_the_manual_s_examples():
    assert run_code_of("docs/api.md")["weights"].shape == (512, 256)
    assert run_code_of("docs/experts.md")["y"].shape == (5, 256)
    assert run_code_of("docs/backends.md")["choice"].backend == "sm100"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
