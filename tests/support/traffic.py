"""Fixtures that count what reads fetch, and that make their pages small."""

from dataclasses import dataclass

import pytest

from rlj_om.read import lookup, one_trip, snapshot
from rlj_om.read.without_script import ScriptlessRead
from rlj_om.scripts import sources
from rlj_om.scripts.read_protocol import FoundRows, LookupReply, ReadReply


@dataclass
class Traffic:
    """What reads have asked of the server."""

    scripts: int = 0
    rows: int = 0
    largest_page: int = 0  # in bytes

    def of(self, query):
        """The query's results, counting from nothing."""
        self.scripts = self.rows = self.largest_page = 0
        return query.all()


def _pages(script, reply):
    if script is sources.READ:
        return [b",\n".join(FoundRows._make(page).docs) for page in ReadReply._make(reply).pages]
    found = LookupReply._make(reply) if script in (sources.LOOKUP, sources.EQUAL) else None
    return [b",\n".join(docs or ()) for docs in (found.docs, found.children)] if found else []


@pytest.fixture
def traffic(monkeypatch):
    seen, ask = Traffic(), snapshot.run_script

    def note(pages):
        pages = list(filter(None, pages))
        seen.scripts += 1
        seen.rows += sum(page.count(b"\n") + 1 for page in pages)
        seen.largest_page = max(seen.largest_page, sum(map(len, pages)))

    def counting(server, call):
        reply = yield from ask(server, call)
        note(_pages(call.script, reply))
        return reply

    def counting_plain_commands(*arguments, run=ScriptlessRead.run):
        if found := (yield from run(*arguments)):
            note(map(b",\n".join, found))
        return found

    monkeypatch.setattr(ScriptlessRead, "run", counting_plain_commands)
    monkeypatch.setattr(snapshot, "run_script", counting)
    monkeypatch.setattr(one_trip, "run_script", counting)
    return seen


@pytest.fixture
def page_budget(monkeypatch):
    """Sets how much work one script may do, so that a small table takes many pages."""
    return lambda work: monkeypatch.setattr(snapshot, "BUDGET", work)


@pytest.fixture
def small_pages(monkeypatch):
    """A few dozen rows to a page, so that small tables take many."""
    monkeypatch.setattr(snapshot, "BUDGET", 120)
    monkeypatch.setattr(lookup, "BUDGET", 120)
    monkeypatch.setattr(lookup, "FIRST_PAGE", 8)
