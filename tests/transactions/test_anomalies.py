"""The anomalies that Hermitage names, after Adya and Bailis et al. None may be committed."""

import pytest

from tests.support.accounts import balances


@pytest.fixture
def Account(bank):
    return bank.Account


def read(client, model, key):
    return client.call(model, "get", key).balance


def write(client, model, key, balance):
    client.call(model(id=key, balance=balance), "save")


def matching(client, query):
    return sorted(row.id for row in client.call(query, "all"))


def test_g0_writes_do_not_interleave(Account, begin):
    one, two = begin(), begin()
    write(one, Account, 1, 11)
    write(two, Account, 1, 12)
    write(one, Account, 2, 21)
    assert one.commit() and balances(Account) == {1: 11, 2: 21}
    write(two, Account, 2, 22)
    assert two.commit() and balances(Account) == {1: 12, 2: 22}


def test_g1a_an_aborted_write_is_never_read(Account, begin):
    one, two = begin(), begin()
    write(one, Account, 1, 101)
    assert (read(one, Account, 1), read(two, Account, 1)) == (101, 10)
    one.abort()
    assert matching(two, Account.find(Account.balance > 100)) == []
    assert two.commit() and balances(Account) == {1: 10, 2: 20}


def test_g1b_an_intermediate_write_is_never_read(Account, begin):
    one, two = begin(), begin()
    write(one, Account, 1, 101)
    assert matching(two, Account.find(Account.balance > 100)) == []
    write(one, Account, 1, 11)
    assert one.commit()
    assert read(two, Account, 1) == 11 and two.commit()


def test_g1c_information_does_not_flow_in_a_circle(Account, begin):
    one, two = begin(), begin()
    write(one, Account, 1, 11)
    write(two, Account, 2, 22)
    assert (read(one, Account, 2), read(two, Account, 1)) == (20, 10)
    assert (one.commit(), two.commit()) == (True, False)
    assert balances(Account) == {1: 11, 2: 20}


def test_otv_an_observed_transaction_does_not_vanish(Account, begin):
    one, two, three = begin(), begin(), begin()
    for client, values in ((one, (11, 19)), (two, (12, 18))):
        for key, balance in enumerate(values, 1):
            write(client, Account, key, balance)
    assert one.commit()
    assert (read(three, Account, 1), read(three, Account, 2)) == (11, 19)
    assert two.commit()
    assert (read(three, Account, 2), read(three, Account, 1)) == (19, 11)
    assert not three.commit()


def test_pmp_a_predicate_does_not_gain_rows(Account, begin):
    one, two = begin(), begin()
    assert matching(one, Account.find(Account.balance == 30)) == []
    write(two, Account, 3, 30)
    assert two.commit()
    matching(one, Account.find(Account.balance >= 30))
    assert not one.commit()


def test_pmp_a_write_by_query_does_not_miss_rows(Account, begin):
    one, two = begin(), begin()
    assert one.call(Account.find(), "update", balance=Account.balance + 10) == 2
    assert two.call(Account.find(Account.balance == 20), "delete") == 1
    assert (one.commit(), two.commit()) == (True, False)
    assert balances(Account) == {1: 20, 2: 30}


def test_p4_no_update_is_lost(Account, begin):
    one, two = begin(), begin()
    for client in (one, two):
        write(client, Account, 1, read(client, Account, 1) + 1)
    assert (one.commit(), two.commit()) == (True, False)
    assert balances(Account) == {1: 11, 2: 20}


@pytest.mark.parametrize("then", ["get", "query", "delete"])
def test_g_single_reads_are_not_skewed(Account, begin, then):
    one, two = begin(), begin()
    assert read(one, Account, 1) == 10
    write(two, Account, 1, 12)
    write(two, Account, 2, 18)
    assert two.commit()
    if then == "get":
        read(one, Account, 2)
    else:
        one.call(Account.find(Account.balance == 18), "all" if then == "query" else "delete")
    assert not one.commit() and balances(Account) == {1: 12, 2: 18}


def test_g2_item_writes_are_not_skewed(Account, begin):
    one, two = begin(), begin()
    for key, client in enumerate((one, two), 1):
        assert read(client, Account, 1) + read(client, Account, 2) == 30
        write(client, Account, key, 0)
    assert (one.commit(), two.commit()) == (True, False)
    assert balances(Account) == {1: 0, 2: 20}


@pytest.mark.parametrize("indexed", [True, False])
def test_g2_inserts_are_not_skewed(Account, begin, indexed):
    one, two = begin(), begin()
    for key, client in enumerate((one, two), 3):
        assert client.call(Account.find(Account.owner == "eve" if indexed else Account.note == "new"), "count") == 0
        client.call(Account, "create", id=key, owner="eve", note="new")
    assert (one.commit(), two.commit()) == (True, False)
    assert sorted(balances(Account)) == [1, 2, 3]


def test_g2_through_a_transaction_that_only_reads(Account, begin):
    one, two, three = begin(), begin(), begin()
    assert matching(one, Account.find()) == [1, 2]
    two.call(Account.find(Account.id == 2), "update", balance=Account.balance + 5)
    assert two.commit()
    assert (read(three, Account, 1), read(three, Account, 2), three.commit()) == (10, 25, True)
    write(one, Account, 1, 0)
    assert not one.commit()
