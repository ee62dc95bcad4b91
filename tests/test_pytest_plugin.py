"""The `rlj_db` fixture, in a user's own test run."""

import os
import subprocess
import sys
from pathlib import Path

USERS_TESTS = """
import os, sys
import pytest

def test_nothing_is_loaded_until_it_is_wanted():
    assert not {"redis", "pydantic", "rlj_om.api"} & sys.modules.keys()

@pytest.mark.parametrize("run", [1, 2])
def test_tables_start_empty(rlj_db, run):
    from shop import Client

    assert Client.find().count() == 0
    Client(name="Vasya").save()
    assert Client.find(Client.name == "Vasya").count() == 1
    assert os.environ["REDIS_OM_URL"] == rlj_db
    open("url", "w").write(rlj_db)
"""
USERS_MODELS = """
from rlj_om import Field, JsonModel

class Client(JsonModel, index=True):
    name: str = Field(unique=True)
"""


def test_a_private_server_and_empty_tables(tmp_path, shared_server):
    (tmp_path / "test_shop.py").write_text(USERS_TESTS)
    (tmp_path / "shop.py").write_text(USERS_MODELS)
    theirs = shared_server("redis8")
    theirs.call("SET", "kept-by-the-plugin-test", "yes")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=tmp_path,
        env={**os.environ, "REDIS_OM_URL": theirs.url},
        capture_output=True,
        text=True,
    )
    assert "3 passed" in run.stdout, run.stdout + run.stderr
    assert theirs.call("GETDEL", "kept-by-the-plugin-test") == "yes"
    assert theirs.call("KEYS", ":shop.Client:*") == []
    assert not Path((tmp_path / "url").read_text().removeprefix("unix://")).exists()
