"""Runs the Python examples of the manual, and follows its links."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import rlj_om
from tests.support import servers
from tests.support.databases import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^(<!-- search only -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These two pages' examples start their own servers, and are run as programs.
PROGRAMS = ("README.md", "command-line.md")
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_the_manual_names_all_that_is_public():
    manual = "\n".join(page.read_text() for page in PAGES)
    twins = {name for name in rlj_om.__all__ if name[1:] in rlj_om.__all__}
    assert [name for name in rlj_om.__all__ if name not in twins and not re.search(rf"\b{name}\b", manual)] == []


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
