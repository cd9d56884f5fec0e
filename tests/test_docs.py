"""The code of the manual runs as it stands, and so does every docstring example."""

import doctest
import importlib
import inspect
import pkgutil
import re
import shlex
import subprocess
from pathlib import Path

import jax
import pytest
from typer.testing import CliRunner

import jaxcube
from jaxcube.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_line(line):
    """Run a line of jaxcube's own. For the others, check that what they name exists."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["jaxcube"]:
        expected = re.search(r"# exits (\d)$|$", line)[1] or 0
        result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
        assert result.exit_code == int(expected), f"{line}\n{result.output}"
    elif words[:1] == ["make"]:
        subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for language, text in blocks(page):
            if language == "python":
                exec(compile(text, str(page), "exec"), namespace)
            elif language == "sh":
                for line in text.replace("\\\n", " ").splitlines():
                    run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def modules():
    names = [module.name for module in pkgutil.walk_packages(jaxcube.__path__, "jaxcube.")]
    return [importlib.import_module(name) for name in names if "__main__" not in name]


def test_every_signature_can_be_shown():
    """Annotations are evaluated late, when a method may hide the module that they name."""
    defined = [
        value
        for module in modules()
        for _, value in inspect.getmembers(module)
        if getattr(value, "__module__", None) == module.__name__
    ]
    classes = list(filter(inspect.isclass, defined))
    methods = [method for kind in classes for method in vars(kind).values()]
    functions = list(filter(inspect.isfunction, defined + methods))
    assert len([*map(inspect.signature, functions), *map(inspect.get_annotations, classes)]) > 300


def test_docstring_examples():
    results = list(map(doctest.testmod, modules()))
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)
