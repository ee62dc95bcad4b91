"""Lints the Lua scripts as the server gets them, with their includes. selene is fetched from conda-forge once."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args

from rlj_om.private_server import conda_program
from rlj_om.scripts import generated, sources
from rlj_om.wire.server import Script

SETTINGS = """
std = "redis"

[lints]
multiple_statements = "allow"
# A script need not use all of what it includes.
unused_variable = "allow"
# A file that is included inside a block has its own names, whatever the script around it has.
shadowing = "allow"
"""
# `error` is among them because selene would allow it only text.
GLOBALS = "base: lua51\nglobals:\n" + "".join(
    f"  {name}:\n    any: true\n" for name in ("ARGV", "KEYS", "bit", "cjson", "cmsgpack", "error", "redis", "struct")
)

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "selene.toml").write_text(SETTINGS)
    Path(folder, "redis.yml").write_text(GLOBALS)
    # Scripts that differ only in their flags, on the first line, are checked once.
    found = [(name, item) for name, item in vars(sources).items() if isinstance(item, Script)]
    for number, form in enumerate(get_args(generated.RowForm)):
        found.append((f"table_{number}", generated.table_script(form, ("one", "другой")).script))
    for source, name in {script.source.partition("\n")[2]: name for name, script in reversed(found)}.items():
        Path(folder, f"{name.lower()}.lua").write_text(source, "utf-8")
    sys.exit(subprocess.run([conda_program("selene", "0.29"), "."], cwd=folder).returncode)
