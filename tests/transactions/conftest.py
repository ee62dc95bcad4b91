import asyncio
from contextlib import ExitStack

import pytest

import rlj_om
from tests.support.accounts import AsyncClient, Client, declare


def _bank(database):
    tables = declare(database.base(), database.partitions)
    tables.db = database
    tables.Account.add([tables.Account(id=1, owner="ann", balance=10), tables.Account(id=2, owner="bob", balance=20)])
    yield tables
    assert rlj_om.check(tables.Account, tables.Card) == []


@pytest.fixture
def bank(each_backend):
    """Two accounts, on one lone server for each backend."""
    yield from _bank(each_backend)


@pytest.fixture
def any_bank(any_db):
    yield from _bank(any_db)


@pytest.fixture(params=["threads", "tasks"])
def begin(request):
    """Opens a transaction for another client."""
    with ExitStack() as stack:
        if request.param == "threads":
            yield lambda: Client(stack)
        else:
            loop = stack.enter_context(asyncio.Runner()).get_loop()
            yield lambda: AsyncClient(loop)
