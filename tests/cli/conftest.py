import sys
import types

import pytest

from tests.cli.support import Terminal
from tests.conftest import _database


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


@pytest.fixture
def plain_db(shared_server):
    """One server, for tests of files, where the backend makes no difference."""
    yield from _database("redis8", shared_server)
