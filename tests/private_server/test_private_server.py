"""`embedded()` and the process under it: privacy, lifetime, data on disk, and finding the program."""

import asyncio
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

from rlj_om.errors import ServerError
from rlj_om.private_server import conda_program, embedded, find_server, keeper, run_server
from tests.support import servers
from tests.support.databases import require
from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]
LONG_ENOUGH_TO_STOP = 5 * keeper.POLL_SECONDS
needs_modules = pytest.mark.skipif(not servers.available("modules"), reason="no build of the modules here")


def program(kind):
    require(kind)
    return conda_program(*servers.PACKAGES[kind])


@pytest.fixture
def binary():
    return program("redis8")


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """An empty folder that is the whole of PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    return folder


def call(url, *command):
    with redis.Redis.from_url(url, decode_responses=True) as client:
        return client.execute_command(*command)


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def socket_of(url):
    return Path(redis.connection.parse_url(url)["path"])


@contextmanager
def python(source, *arguments):
    """Another Python process, in a process group of its own, that reads its input and prints what it did."""
    imports = "import os, sys, time\nfrom rlj_om.private_server import *\n"
    command = [sys.executable, "-u", "-c", imports + textwrap.dedent(source), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


class TestPrivacy:
    def test_only_this_user_can_reach_the_server(self):
        with embedded() as url:
            assert call(url, "INFO")["tcp_port"] == 0
            assert stat.S_IMODE(socket_of(url).stat().st_mode) == 0o600
            assert stat.S_IMODE(socket_of(url).parent.stat().st_mode) == 0o700

    def test_only_this_user_can_read_the_data(self, tmp_path):
        with embedded(tmp_path / "data") as url:
            call(url, "SET", "key", "secret")
        made = list(tmp_path.rglob("*"))
        assert any(file.suffix == ".aof" for file in made)
        assert [file.name for file in made if file.stat().st_mode & 0o077] == []

    def test_a_port_is_opened_on_loopback_only(self, binary):
        port = servers.free_port()
        with run_server(binary, port=port) as server, redis.Redis.from_url(server.url) as client:
            assert server.url == f"redis://127.0.0.1:{port}"
            assert client.config_get("bind") == {"bind": "127.0.0.1"}

    @pytest.mark.parametrize("name", ["x" * 120, "я ?#%20"])
    def test_any_temporary_folder_will_do(self, monkeypatch, name):
        with tempfile.TemporaryDirectory(dir="/tmp") as parent:
            (Path(parent) / name).mkdir()
            monkeypatch.setattr(tempfile, "tempdir", f"{parent}/{name}")
            with embedded() as url:
                assert call(url, "PING")


class TestLifetime:
    def test_nothing_is_left_after_the_block_even_on_an_error(self):
        with pytest.raises(ZeroDivisionError), embedded() as url:
            pid = call(url, "INFO")["process_id"]
            raise ZeroDivisionError
        assert not alive(pid)
        assert not socket_of(url).parent.exists()

    def test_two_servers_share_nothing(self):
        with embedded() as outer, embedded() as inner:
            call(outer, "SET", "key", "outer")
            assert call(inner, "GET", "key") is None

    def test_it_stops_when_its_owner_is_killed_although_a_forked_child_lives(self):
        source = """
            with embedded() as url:
                if os.fork():
                    print(url)
                sys.stdin.read()
        """
        with python(source) as owner:
            url = owner.stdout.readline().strip()
            pid = call(url, "INFO")["process_id"]
            owner.kill()
            wait_until(lambda: not alive(pid) and not socket_of(url).parent.exists(), "the server to go", 5)

    def test_it_outlives_the_thread_that_started_it(self, binary):
        with ExitStack() as stack:
            started = []
            thread = threading.Thread(target=lambda: started.append(stack.enter_context(run_server(binary))))
            thread.start()
            thread.join()
            time.sleep(LONG_ENOUGH_TO_STOP)
            assert call(started[0].url, "PING")

    def test_it_outlives_a_forked_child_that_leaves_the_block(self):
        source = """
            with embedded() as url:
                if os.fork() == 0:
                    sys.exit()
                os.wait()
                print(url)
                sys.stdin.read()
        """
        with python(source) as owner:
            url = owner.stdout.readline().strip()
            time.sleep(LONG_ENOUGH_TO_STOP)
            assert call(url, "PING")

    def test_ctrl_c_leaves_it_running_for_the_owner_to_clean_up(self):
        source = """
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
            with embedded() as url:
                try:
                    print(url)
                    time.sleep(60)
                except KeyboardInterrupt:
                    sys.stdin.read()
        """
        with python(source) as owner:
            url = owner.stdout.readline().strip()
            os.killpg(owner.pid, signal.SIGINT)
            time.sleep(LONG_ENOUGH_TO_STOP)
            assert call(url, "PING")


class TestData:
    def test_it_stays_in_the_folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        with embedded("мои данные/shop") as url:
            call(url, "SET", "key", "kept")
        with embedded(tmp_path / "мои данные" / "shop") as url:
            assert call(url, "GET", "key") == "kept"

    @pytest.mark.parametrize("kind", ["redis8", "redis7", "valkey"])
    def test_an_acknowledged_write_survives_a_crash(self, kind, tmp_path):
        with run_server(program(kind), path=tmp_path) as server:
            call(server.url, "SET", "key", "kept")
            server.kill()
            assert not alive(server.pid)
            server.start()
            assert call(server.url, "GET", "key") == "kept"

    def test_the_start_waits_for_the_data_to_load(self, binary, tmp_path):
        slowly = ["--key-load-delay", "200"]
        with run_server(binary, *slowly, path=tmp_path) as server:
            with redis.Redis.from_url(server.url) as client:
                client.eval("for n = 1, 3000 do redis.call('SET', n, n) end", 0)
            server.stop()
            server.start()
            assert call(server.url, "INFO")["loading"] == 0

    def test_a_folder_in_use_is_refused_and_its_server_undisturbed(self, tmp_path):
        with embedded(tmp_path) as url:
            with pytest.raises(ServerError, match=f"already using {tmp_path}"), embedded(tmp_path):
                pass
            assert call(url, "PING")

    def test_the_folder_can_be_reopened_at_once_after_its_owner_is_killed(self, tmp_path):
        with python("with embedded(sys.argv[1]) as url: print(url); sys.stdin.read()", tmp_path) as owner:
            call(owner.stdout.readline().strip(), "SET", "key", "kept")
            owner.kill()
            with embedded(tmp_path) as url:
                assert call(url, "GET", "key") == "kept"

    def test_a_file_is_refused_as_the_folder(self, tmp_path):
        (tmp_path / "shop.db").touch()
        with pytest.raises(ServerError, match=r"shop\.db as the data folder"), embedded(tmp_path / "shop.db"):
            pass


class TestStarting:
    @needs_modules
    def test_modules_load_with_their_arguments(self, monkeypatch, on_path):
        (on_path / "redis-server").symlink_to(program("redis7"))  # too old for them, so passed over
        monkeypatch.chdir(servers.module_folder())
        with embedded(modules=["rejson.so", (Path("redisearch.so"), "MAXSEARCHRESULTS", "7")]) as url:
            assert call(url, "JSON.SET", "key", "$", "{}")
            setting = call(url, "FT.CONFIG", "GET", "MAXSEARCHRESULTS")  # pairs in RESP2, redis-py 7's default
            assert dict(setting) == {"MAXSEARCHRESULTS": "7"}

    def test_a_failure_quotes_the_server(self, tmp_path):
        with pytest.raises(ServerError, match=r"(?s)did not start.*absent\.so"):  # noqa: SIM117
            with embedded(modules=[tmp_path / "absent.so"]):
                pass

    def test_a_missing_program_is_named(self, tmp_path):
        with pytest.raises(ServerError, match="No such file"), run_server(tmp_path / "absent"):
            pass

    def test_the_server_on_a_taken_port_is_not_mistaken_for_ours(self, binary):
        with run_server(binary, port=servers.free_port()) as first:  # noqa: SIM117
            with pytest.raises(ServerError, match="already in use"), run_server(binary, port=first.port):
                pass


class TestFindingTheProgram:
    @pytest.mark.parametrize("kind", ["redis7", "valkey"])
    def test_one_on_path_comes_first(self, on_path, kind):
        installed = program(kind)
        (on_path / installed.name).symlink_to(installed)
        with embedded() as url:
            info = call(url, "INFO")
        assert info.get("valkey_version", info["redis_version"]).startswith(servers.PACKAGES[kind][1])

    def test_otherwise_it_is_conda_forges(self, on_path):
        with embedded() as url:
            assert call(url, "INFO")["redis_version"].startswith("8.8.")

    def test_with_neither_the_error_names_the_fix(self, on_path, monkeypatch):
        old = on_path / "redis-server"
        old.write_text("#!/bin/sh\necho Redis server v=6.2.6 sha=00000000:0\n")
        old.chmod(0o755)
        monkeypatch.setitem(sys.modules, "rattler", None)
        with pytest.raises(ServerError, match=r"7\.0 or later.*is version 6\.2.*rlj-om\[embedded\]"):
            find_server()


class TestInstalling:
    @pytest.fixture(autouse=True)
    def empty_cache(self, binary, tmp_path, monkeypatch):
        # Ours starts empty. rattler's stays, to save the downloads.
        downloads = Path(os.environ.get("RATTLER_CACHE_DIR") or binary.parents[3] / "rattler" / "cache")
        monkeypatch.setenv("RATTLER_CACHE_DIR", str(downloads))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def test_several_processes_can_install_at_once(self, tmp_path):
        source = """
            with run_server(conda_program("redis-server", "8.8")) as server:
                print(server.running)
        """
        with python(source) as first, python(source) as second, python(source) as third:
            assert [each.stdout.read() for each in (first, second, third)] == ["True\n"] * 3
        assert len(list(tmp_path.glob("rlj-om/*/bin/redis-server"))) == 1

    def test_an_interrupted_installation_is_redone(self):
        installed = conda_program("redis-server", "8.8")
        (installed.parents[1] / ".complete").unlink()
        shutil.rmtree(installed.parent)
        with run_server(conda_program("redis-server", "8.8")) as server:
            assert call(server.url, "PING")

    def test_it_works_inside_an_event_loop(self, tmp_path):
        async def main():
            return conda_program("redis-server", "8.8")

        installed = asyncio.run(main())
        assert installed.is_relative_to(tmp_path) and installed.exists()

    def test_a_failure_names_what_was_wanted(self):
        with pytest.raises(ServerError, match=r"Could not install redis-server 0\.1 from conda-forge"):
            conda_program("redis-server", "0.1")
