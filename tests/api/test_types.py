"""What type checkers make of a user's file."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
USERS_FILE = Path(__file__).with_name("typed_usage.py")


def check(command, tmp_path, *marks):
    """Assert that the checker reports just the lines that end in one of the marks."""
    text = USERS_FILE.read_text()
    (tmp_path / "shop.py").write_text(text)
    run = [sys.executable, "-m", *command, tmp_path / "shop.py"]
    report = subprocess.run(run, cwd=ROOT, capture_output=True, text=True).stdout
    errors = {int(line) for line in re.findall(r"shop\.py:(\d+):(?:\d+ -)? error", report)}
    assert errors == {number for number, line in enumerate(text.splitlines(), 1) if line.endswith(marks)}, report


# mypy has the options of `make lint`, which turn the plugin on. With others, each would spoil the other's cache.
def test_mypy_with_the_plugin(tmp_path):
    check(["mypy", "--strict"], tmp_path, "# wrong", "# wrong, with the plugin")


def test_pyright(tmp_path):
    check(["pyright", "--pythonpath", sys.executable], tmp_path, "# wrong")
