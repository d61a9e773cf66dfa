"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "third_party" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_code_of(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, names)
    return names


def test_the_readme_s_example():
    names = run_code_of("README.md")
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
