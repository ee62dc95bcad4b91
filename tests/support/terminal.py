"""Runs the `rlj` command in the test's own process."""

import sys
import types
from pathlib import Path

import pytest
from click.testing import CliRunner

from rlj_om.cli.main import rlj


class Terminal:
    """Runs `rlj` in this process, on the server that the test is connected to."""

    def __init__(self, module):
        self.module = module

    def __call__(self, *words, code=0, input=None):
        result = CliRunner().invoke(rlj, ["--models", self.module, *words], input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stdout_bytes.decode() if code == 0 else result.output

    def load(self, model, content, *options, code=0):
        Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return self("load", model.__name__, "file", *options, code=code)

    def refuses(self, model, content, *options):
        """The message, having seen that nothing was written."""
        before = stored(model)
        message = self.load(model, content, *options, code=1)
        assert stored(model) == before
        assert "Nothing was written" in message
        return message


def stored(model):
    return [tuple(vars(row).values()) for row in model.find().sort_by("pk").all()]


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """Gives, for some models, a function that runs `rlj` on them in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def on(*models):
        module = types.ModuleType("models_of_a_test")
        vars(module).update({model.__name__: model for model in models})
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return Terminal(module.__name__)

    return on
