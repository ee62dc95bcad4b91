"""What a transaction must recheck of a sieve, which is an exists() that the read script tests on primary keys.

The script tests keys in batches, and gives each a verdict: it passes, it fails, or the script cannot be sure. The rows
that fail are not fetched, and nor are those inside the exists(). So the commit tests the same batches again.

A sieve's links are the tables inside its exists(). The first is looked up by the keys that are tested.
"""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from rlj_om.backends.store import Shard
from rlj_om.plan.steps import JoinStep
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.constants import FAILS, PASSES
from rlj_om.scripts.read_protocol import KeySieve
from rlj_om.scripts.write_protocol import Recheck
from rlj_om.transactions.checks import Check


class Verdicts:
    """The verdicts on the keys of one page."""

    def __init__(self, reply: bytes) -> None:
        """Parse the read script's JSON: a list of batches, each its keys and a text with a letter for each key."""
        self._batches = msgspec.json.decode(reply, type=list[tuple[list[str], str]])
        pairs = [pair for keys, letters in self._batches for pair in zip(keys, letters, strict=True)]
        self.passed = [key for key, letter in pairs if letter == PASSES]
        self.failed = [key for key, letter in pairs if letter == FAILS]
        self.keys_tested = len(pairs)

    def checks(self, sieves: Sequence[KeySieve], shards: Sequence[Shard]) -> list[Check]:
        """Return the checks by which a commit confirms that the sieves still give these verdicts.

        `shards` has the shard of each link in turn. Every check `rests_on_unread_rows`, which tells the commit that
        the expiry of any row in its table could fail it. A `recheck_cost` is the server's work, in small rows.
        """
        # A link names its shard by a place in the read's list of shards. The recheck has a list of its own.
        numbers = iter(range(1, len(shards) + 1))
        renumbered = [
            replace(sieve, links=[replace(link, shard=next(numbers)) for link in sieve.links]) for sieve in sieves
        ]
        sifted = {"shards": [shard.wire for shard in shards], "sieves": renumbered, "batches": self._batches}
        retest = Check(shards[0], Recheck(sifted=sifted), rests_on_unread_rows=True)
        retest.recheck_cost = self.keys_tested
        # These ask nothing. They have the commit lock the other tables, or watch their logs, where it does the first's.
        others = [Check(shard, Recheck(lookup=[]), rests_on_unread_rows=True) for shard in shards[1:]]
        for check in others:
            check.recheck_cost = 1  # only a check with a cost is ever replaced by a watch on its table's log
        return [retest, *others]


def keys_leading_to(join: JoinStep, docs: Iterable[Doc | None]) -> list[str] | None:
    """Return the keys by which a sieve's first link would find these rows, or None if one is no integer or text."""
    # The join finds its rows by one top-level field, which holds the key of the row that is tested.
    values = [doc.data.get(join.paths[0].steps[0]) for doc in docs if doc]
    are_plain = all(value is None or value.__class__ in (int, str) for value in values)
    return [str(value) for value in values if value is not None] if are_plain else None
