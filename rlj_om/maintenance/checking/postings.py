"""Sees that each member of a full-text index has its postings. The members are checked as any index's are."""

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import StepSizer, fetch_rows, run_on_shard, scan_members
from rlj_om.catalog.tables import Catalog
from rlj_om.maintenance.steps.jobs import Problem, update_rows
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import key_in
from rlj_om.wire.effects import Op

_MEMBERS_PER_STEP = 20  # each of which has a hundred postings or so


def _post_again(catalog: Catalog, shard: Shard, name: str, members: list[str]) -> Op[None]:
    """Take these members out of an index, and put their rows back into it as they are now."""
    store, members_by_key = shard.store, {key_in(member): member for member in members}

    def reindex(key: str, doc: Doc | None, commands: Commands) -> None:
        store.sets.remove(shard.prefix, commands, name, members_by_key[key])
        for _, current in store.members({key: doc} if doc else {}, [name]):
            store.sets.add_all(shard.prefix, commands, name, current)

    rows = yield from fetch_rows(shard, list(members_by_key))
    yield from update_rows(catalog, shard, {key: rows.get(key) for key in members_by_key}, reindex=reindex)


def _check_index(catalog: Catalog, shard: Shard, name: str, repair: bool) -> Op[list[Problem]]:
    """Return a problem for each row that lacks postings in one shard's index."""
    problems: list[Problem] = []
    message = f"{shard.prefix}{name}{keys.POSTINGS} lacks some of its words"

    def check_page(members: list[bytes]) -> Op[None]:
        # UNPOSTED is our script's own command. It gives those of the members that lack a posting for some word.
        [found] = yield from run_on_shard(shard, [("UNPOSTED", shard.prefix + name, *members)])
        unposted = [member.decode() for member in found]
        problems.extend(Problem(shard.store.name, key_in(member), "index", message, repair) for member in unposted)
        if repair and unposted:
            yield from _post_again(catalog, shard, name, unposted)

    yield from scan_members(shard, name, (b"-", b"+"), StepSizer(_MEMBERS_PER_STEP), check_page)
    return problems


def clear_postings_of_lost_members(store: Store) -> Op[None]:
    """Remove the postings of a full-text index whose set of members is gone, since a repair will post each row anew."""
    for index in store.indexes("text"):
        for shard in store.shards:
            members, *derived = (shard.prefix + name for name in store.index_keys(index))
            if (yield from run_on_shard(shard, [("EXISTS", members)])) == [0]:
                # EXPECT is our script's own command. It stops the script if a writer has added a member since.
                yield from run_on_shard(shard, [("EXPECT", "0", "EXISTS", members), ("UNLINK", *derived)], write=True)


def check_postings(catalog: Catalog, store: Store, repair: bool) -> Op[list[Problem]]:
    """Return a problem for each row that a search could miss for lack of a posting. With `repair`, post it again."""
    problems = []
    for index in store.indexes("text"):
        for shard in store.shards:
            problems += yield from _check_index(catalog, shard, store.set_name(index), repair)
    return problems
