"""The installed command, in real processes: the manual's examples, pipes, terminals and signals."""

import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import rlj_om
from models import Client

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/reference/command-line.md").read_text()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("RLJ_MODELS", raising=False)


def shell(command):
    run = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return run.stdout


@contextmanager
def serving():
    with subprocess.Popen(["rlj", "serve", "data"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield shlex.split(server.stdout.readline())[1].removeprefix("REDIS_OM_URL=")
        finally:
            server.terminate()
    assert server.returncode == 0


def test_the_manuals_examples(rlj_db, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    examples = "".join(re.findall(r"```console\n(.*?)```", MANUAL, re.DOTALL)).split("$ ")[1:]
    assert len(examples) > 10
    for example in examples:
        command, _, output = example.partition("\n")
        assert shell(command) == output, command


def test_serve_keeps_its_data_and_its_folder():
    with serving() as url, rlj_om.connected(url):
        Client(id=1, name="Vasya").save()
    assert not Path(url.removeprefix("unix://")).exists()
    with serving() as url:
        assert shell(f"rlj --url {url} --models models/client.py export client") == "id,name\n1,Vasya\n"
        assert shell("rlj serve data").startswith("Error: Another server is already using")


def test_a_closed_pipe_is_quiet(rlj_db):
    Client.add(Client(id=number, name="x" * 200) for number in range(3000))
    assert shell("(rlj export client; echo $? > code) | head -1; cat code") == "id,name\n141\n"


def test_progress_is_shown_on_a_terminal(rlj_db):
    Path("clients.csv").write_text("id,name\n1,Vasya\n")
    ours, theirs = pty.openpty()
    command = ["rlj", "load", "client", "clients.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as load:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # how Linux ends a terminal's output
            while part := screen.read(4096):
                shown += part
        assert load.stdout.read() == b"Loaded 1 row into Client.\n"
    assert b"Writing Client" in shown


def test_help_loads_nothing_heavy():
    imported = shell(f"{sys.executable} -X importtime -m rlj_om.cli sql --help")
    assert "Examples:" in imported
    assert not re.findall(r"\| +(rich|redis|pydantic)\b", imported)
