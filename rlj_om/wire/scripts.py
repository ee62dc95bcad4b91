"""The Lua scripts, assembled from the files in rlj_om/lua."""

import hashlib
import re
from importlib import resources

_INCLUDE = re.compile(r"^ *--#include (\w+)$", re.MULTILINE)


def _assemble(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    source = (resources.files("rlj_om") / "lua" / f"{name}.lua").read_text("utf-8")
    return _INCLUDE.sub(lambda match: _assemble(match[1], seen), source)


class Script:
    def __init__(self, name: str, flags: str = "") -> None:
        self.source = f"#!lua flags={flags}\n{_assemble(name, set())}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        self.writes = flags != "no-writes"
        self.by_sha, self.by_source = ("EVALSHA", "EVAL") if self.writes else ("EVALSHA_RO", "EVAL_RO")


READ = Script("read", "no-writes")
WRITE = Script("write")
DELETE = Script("write", "allow-oom")  # a full server must still let rows go
INSPECT = Script("commands", "no-writes")
ALTER = Script("commands", "allow-oom")
COPY = Script("commands")
RECORD = Script("record", "allow-oom")  # so that an index can be dropped, or a conversion called off
