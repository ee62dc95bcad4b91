"""`rlj sql` with no statement, on a real terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time
from functools import partial
from pathlib import Path

from models import Client
from tests.support.servers import wait_until


def test_the_prompt(rlj_db, tmp_path):
    Client(id=1, name="Vasya").save()
    history = tmp_path / "history"
    history.write_text("select 'remem' || 'bered';\n")
    ours, theirs = pty.openpty()

    def typing(keys, wanted):
        os.write(ours, keys.encode())
        shown = ""
        while not (wanted in shown and shown.endswith("> ")):
            assert select.select([ours], [], [], 30)[0], shown
            shown += os.read(ours, 4096).decode()
        return shown

    command, root = [sys.executable, "-m", "rlj_om.cli", "sql"], Path(__file__).parents[2]
    settings = {**os.environ, "RLJ_HISTORY": str(history), "TERM": "dumb"}
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored
    with subprocess.Popen(command, **terminal, cwd=root, env=settings, preexec_fn=hear_ctrl_c) as program:
        try:
            assert "Client, " in typing("", "Tables: ")
            typing("\x10\n", "remembered")  # Ctrl-P
            typing("select upper(name)\n", "...>")
            assert "(1 row)" in typing("from client;\n", "VASYA")
            typing("select nothing_ from client;\n", "Error: There is no column")
            assert "decimal" in typing(".schema order\n", "rows)")
            os.write(ours, b"with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n;\n")
            wait_until(lambda: termios.tcgetattr(theirs)[3] & termios.ICANON, "the prompt to take the line")
            time.sleep(0.3)
            program.send_signal(signal.SIGINT)
            typing("", "Interrupted")
            os.write(ours, b"\x04")
            assert program.wait(30) == 0
        finally:
            program.kill()
            os.close(ours)
            os.close(theirs)
    assert "from client;" in history.read_text()
