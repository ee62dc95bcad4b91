"""Runs the Python examples of the manual, and follows its links."""

import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import rlj_om
from rlj_om import admin, bulk, importer
from tests.support import servers
from tests.support.databases import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^(<!-- search only -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These pages' examples start their own servers, and are run as programs.
PROGRAMS = ("README.md", "command-line.md", "testing.md")
WITH_EXAMPLES = [page for page in PAGES if page.name not in PROGRAMS and EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("kind", ["modules", "redis8"])
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, kind, monkeypatch):
    require(kind)
    module = types.ModuleType(f"manual_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text()
    assert "assert " in text, "an example shows its result with assert"
    with servers.start(kind) as server, rlj_om.connected(server.url):
        for example in EXAMPLE.finditer(text):
            if kind == "modules" or not example[1]:
                lines_before = "\n" * text.count("\n", 0, example.start(2))
                exec(compile(lines_before + example[2], str(page), "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (rlj_om, admin, bulk, importer)
    for name in module.__all__
}


def is_ours(value):
    return getattr(value, "__module__", "rlj_om").startswith("rlj_om")


def test_the_reference_has_every_public_name():
    reference = "\n".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    generated = re.findall(r"^::: (\S+)$", reference, re.MULTILINE)
    missing = [name for name in PUBLIC if name not in generated]
    assert [name for name in missing if is_ours(PUBLIC[name]) or f"`{name.split('.')[-1]}`" not in reference] == []


def test_every_public_name_and_method_has_a_docstring():
    documented = dict(PUBLIC)
    classes = [value for value in PUBLIC.values() if inspect.isclass(value)]
    for owner in filter(is_ours, {base for value in [*classes, type(rlj_om.func)] for base in value.__mro__}):
        for name, member in vars(owner).items():
            if inspect.isroutine(member) and not name.startswith("_"):
                documented[f"{owner.__name__}.{name}"] = member
    assert [name for name, value in documented.items() if is_ours(value) and not value.__doc__] == []


def test_the_tests_in_the_guide_to_testing_pass(tmp_path):
    guide = (ROOT / "docs/guides/testing.md").read_text()
    (tmp_path / "test_guide.py").write_text("\n".join(example[2] for example in EXAMPLE.finditer(guide)))
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, text=True, capture_output=True)
    assert f"{guide.count('def test_')} passed" in run.stdout, run.stdout


def test_the_tutorial_runs_as_it_says(tmp_path):
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "run.py").write_text(re.search(r"```py\n(.*?)```", tutorial, re.DOTALL)[1])
    (tmp_path / "myshop.py").write_text("\n".join(example[2] for example in EXAMPLE.finditer(tutorial)))
    assert subprocess.check_output([sys.executable, "run.py"], cwd=tmp_path, stderr=subprocess.STDOUT) == b""


def test_the_architecture_page_has_every_package_and_only_paths_that_exist():
    text = (ROOT / "docs/how-it-works/architecture.md").read_text()
    library = ROOT / "rlj_om"
    packages = [marker.parent.name for marker in library.glob("*/__init__.py")]
    assert [name for name in packages if f"`{name}`" not in text] == []
    paths = re.findall(r"`([\w/]+(?:\.py|\.lua|/))`", text)
    assert [path for path in paths if not (library / path).exists() and not (ROOT / path).exists()] == []


def test_the_quick_start_prints_what_the_readme_says(tmp_path):
    readme = (ROOT / "README.md").read_text()
    program, output = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", readme, re.DOTALL).groups()
    (tmp_path / "start.py").write_text(program)
    assert subprocess.check_output([sys.executable, "start.py"], cwd=tmp_path, text=True) == output


def test_the_demo_prints_one_table_for_each_backend():
    output = subprocess.check_output([sys.executable, "-m", "models.demo"], cwd=ROOT, text=True)
    search, buckets = re.search(r"\nsearch\n(.*)\nbuckets\n(.*)", output, re.DOTALL).groups()
    assert [line.split() for line in buckets.splitlines()[1:]] == [
        ["1", "Vasya", "1", "Car", "100.00"],
        ["2", "Маша", "2", "Dress", "50.00"],
        ["2", "Маша", "3", "Туфельки", "50.00"],
        ["3", "Petya", "NULL", "NULL", "NULL"],
    ]
    assert search == buckets if servers.available("modules") else "no build for this platform" in search
