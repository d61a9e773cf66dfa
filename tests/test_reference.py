"""docs/reference.md lists the whole public interface, as the code has it."""

import argparse
import functools
import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest

import nvfp4_cutlass as nv
from nvfp4_cutlass import cli


@pytest.fixture(scope="module")
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "reference.md").read_text()


def section(page, heading):
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows_by_name(table):
    return {name: row for row, name in re.findall(r"(?m)^(\| `([\w-]+).*)", table)}


def test_it_lists_every_public_name_and_no_other(page):
    assert set(re.findall(r"`nv\.(\w+)", page)) == {*nv.__all__, "__version__"}


def test_its_signatures_are_those_of_the_code(page):
    listed = dict(re.findall(r"`nv\.([\w.]+)(\(.*?\))`", page))
    assert set(nv.__all__) - set(listed) == {"BuildError", "PerformanceWarning"}
    for name, signature in listed.items():
        parameters = inspect.signature(functools.reduce(getattr, name.split("."), nv)).parameters
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()])
        assert signature == str(bare).replace("'", '"').replace("Ellipsis", "..."), name


def test_it_lists_every_command_with_its_flags(page):
    rows = rows_by_name(section(page, "Commands"))
    assert set(rows) == set(cli._COMMANDS)
    for name, command in cli._COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        flags = re.findall(r"--[\w-]+", parser.format_usage())
        assert set(re.findall(r"`(--[\w-]+)`", rows[name])) == set(flags), name


def test_it_lists_every_environment_variable_that_the_package_reads(page):
    source = "".join(path.read_text() for path in Path(nv.__file__).parent.rglob("*.py"))
    read = re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', source)
    assert set(re.findall(r"`([A-Z]\w+)`", section(page, "Environment variables"))) == set(read)


def test_it_lists_every_extra(page):
    extras = importlib.metadata.metadata("nvfp4-cutlass").get_all("Provides-Extra")
    assert set(rows_by_name(section(page, "Extras"))) == set(extras)
