"""What type checkers make of a user's file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USERS_FILE = Path(__file__).with_name("typed_usage.py")


# mypy has the options of `make lint`: with others, each would spoil the cache for the other.
@pytest.mark.parametrize(
    "command", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_only_the_marked_lines_are_errors(command, tmp_path):
    text = USERS_FILE.read_text()
    (tmp_path / "shop.py").write_text(text)
    run = [sys.executable, "-m", *command, tmp_path / "shop.py"]
    report = subprocess.run(run, cwd=ROOT, capture_output=True, text=True).stdout
    errors = {int(line) for line in re.findall(r"shop\.py:(\d+):(?:\d+ -)? error", report)}
    marked = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# wrong")}
    assert errors == marked, report
