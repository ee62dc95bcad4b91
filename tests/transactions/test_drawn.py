"""Drawn transactions, run at once, must have told and left what they would in SQLite in some serial order."""

import pytest

from rlj_om.transactions import footprints, session
from tests.support.drawn_transactions import (
    BalancingProgram,
    interleaved,
    let_cards_expire,
    play,
    racing,
    rerun_with_outside_models,
    with_a_fork,
    write_with_redis_om,
)


@pytest.fixture(params=[1000, 0], ids=["by lookups", "by the log"])
def each_way_to_recheck(request, monkeypatch):
    monkeypatch.setattr(footprints, "MOST_ROWS", request.param)


def test_concurrent_transactions_are_serializable(each_backend, each_way_to_recheck):
    assert 36 > play(each_backend, interleaved, rounds=12) > 18  # some conflicted, and most did not


def test_so_are_those_among_rows_that_have_expired(each_backend, each_way_to_recheck):
    assert play(each_backend, interleaved, rounds=14, before_each_round=let_cards_expire) > 14


def test_so_are_those_on_rows_that_redis_om_has_written(search_db, each_way_to_recheck):
    assert play(search_db, interleaved, rounds=15, before_each_round=write_with_redis_om) > 15


@pytest.mark.parametrize("most_own_rows", [64, 1])
@pytest.mark.parametrize("before_each_round", [None, let_cards_expire])
def test_so_are_those_that_read_totals_after_writing(
    each_backend, each_way_to_recheck, monkeypatch, most_own_rows, before_each_round
):
    monkeypatch.setattr(footprints, "_MOST_OWN_ROWS", most_own_rows)
    assert 60 > play(each_backend, interleaved, 20, before_each_round=before_each_round, program=BalancingProgram) > 20


def test_so_are_those_that_read_totals_beside_redis_om(search_db):
    assert play(search_db, interleaved, 15, before_each_round=write_with_redis_om, program=BalancingProgram) > 15


def test_so_are_those_whose_commits_overlap(each_backend, each_way_to_recheck):
    # The threads' order decides how many conflict. Only each round's first commit is sure to pass.
    assert play(each_backend, racing, rounds=12) >= 12


@pytest.mark.parametrize("run", [interleaved, rerun_with_outside_models])
def test_so_are_those_on_a_table_too_large_to_read_again(each_backend, run):
    assert play(each_backend, run, rounds=8, other_rows=1100) > 12


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_so_are_those_that_fork(each_backend):
    assert play(each_backend, with_a_fork, rounds=12) > 12


def test_so_are_those_that_run_again(each_backend):
    assert play(each_backend, rerun_with_outside_models, rounds=12) == 36


def test_so_are_those_whose_reads_are_rechecked_in_steps(each_backend, monkeypatch):
    monkeypatch.setattr(session, "MOST_WORK", -1000)
    assert 36 > play(each_backend, interleaved, rounds=12) > 18
