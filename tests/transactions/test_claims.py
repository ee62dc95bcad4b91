"""Queues."""

import asyncio
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlj_om import ConflictError, Field, QueryError, exists, migrate, trace, transaction
from rlj_om.api.queries import claims, offers
from rlj_om.wire.drivers import run
from rlj_om.wire.effects import backoff
from tests.support.accounts import elsewhere
from tests.support.maintenance import model


def test_the_wait_after_a_lost_race_has_a_limit_however_many_were_lost():
    assert 0 <= backoff(0.001, 5000).seconds <= 0.05


def queue_of(database, jobs):
    class Job(database.base(), index=True):
        id: int = Field(primary_key=True)
        state: str = "new"
        made: int
        worker: int = Field(default=0, ge=0)
        tries: int = 0

        class Meta:
            indexes = [("state", "made")]
            partitions = database.partitions

    Job.add([Job(id=number, made=-number) for number in range(jobs)])
    return Job, Job.find(Job.state == "new").sort_by("made")


def test_it_returns_the_head_of_the_queue_updated(any_db):
    Job, new = queue_of(any_db, 5)
    jobs = new.limit(3).claim(state="running", tries=Job.tries + 1)
    assert [(job.id, job.state, job.tries) for job in jobs] == [(number, "running", 1) for number in (4, 3, 2)]
    assert jobs[0].save() == Job.get(4)
    assert [[job.id for job in query.claim(state="running")] for query in (new.limit(0), new, new)] == [[], [1, 0], []]


@pytest.mark.parametrize("sharing", [True, False], ids=["one process", "as several"])
def test_no_job_is_claimed_twice(each_backend, sharing, monkeypatch):
    Job, new = queue_of(each_backend, 120)
    monkeypatch.setattr(claims, "_MOST_SHARED", 200 * sharing)

    def work(worker):
        taken = []
        while jobs := new.limit(worker % 3 + 1).claim(state="running", worker=worker, tries=Job.tries + 1):
            taken += [(job.id, job.worker, job.tries) for job in jobs]
        return taken

    with ThreadPoolExecutor(8) as pool:
        taken = sorted(job for jobs in pool.map(work, range(8)) for job in jobs)
    assert taken == Job.find(Job.tries == 1).sort_by("id").select("id", "worker", "tries").all() and len(taken) == 120


def test_an_offered_row_must_still_match_and_be_unchanged(each_backend, monkeypatch):
    Job, new = queue_of(each_backend, 12)
    monkeypatch.setattr(offers, "_RIVALRY", 60)
    catalog, question = new.limit(2)._bound_query()
    rivals = offers.Offers(catalog, run(catalog.bind(Job.__table__)), question)
    rivals.lost([Job.get(0)])
    assert [job.id for job in run(rivals.take(2))] == [11, 10]  # and then that rival dies
    Job.get(9).update(state="cancelled")
    claimed = [job.id for _ in range(7) for job in new.limit(2).claim(state="running")]
    assert sorted(claimed) == [*range(9), 10, 11]


def test_a_busy_process_takes_offered_rows_ahead(each_backend, monkeypatch):
    Job, new = queue_of(each_backend, 40)
    monkeypatch.setattr(offers, "_RIVALRY", 60)
    monkeypatch.setattr(offers, "_AHEAD", 60)
    catalog, question = new.limit(1)._bound_query()
    offers.Offers(catalog, run(catalog.bind(Job.__table__)), question).lost([Job.get(0)])
    with trace() as calls:
        claimed = [new.limit(1).claim(state="running")[0].id for _ in range(20)]
    assert len(set(claimed)) == 20 and statistics.median(call.round_trips for call in calls) == 1


def test_rows_are_offered_only_to_those_who_know_the_record_that_they_were_read_under(each_backend, monkeypatch):
    monkeypatch.setattr(offers, "_RIVALRY", 60)
    Base = each_backend.base()
    Old = model(Base, tip=(int, 0), state=(str, "new"))
    Old.add([Old(id=number, tip=5) for number in range(12)])
    catalog, question = Old.find(Old.state == "new").limit(1)._bound_query()
    outdated = run(catalog.bind(Old.__table__))
    migrate(model(Base, gratuity=(int, Field(0, was="tip")), state=(str, "new")))
    rows = [Old.get(0)]
    for store, expected in ((outdated, None), (run(catalog.bind(Old.__table__)), [5]), (outdated, None)):
        rivals = offers.Offers(catalog, store, question)
        rivals.lost(rows)
        taken = run(rivals.take(1))
        assert (taken and [row.tip for row in taken]) == expected


def test_one_callers_bad_value_is_not_anothers_error(each_backend):
    _, new = queue_of(each_backend, 9)

    async def together():
        calls = (new.limit(2).aclaim(state="running", worker=worker) for worker in (1, 2, -1, 3))
        return await asyncio.gather(*calls, return_exceptions=True)

    one, two, refused, three = asyncio.run(together())
    assert [job.worker for job in one + two + three] == [1, 1, 2, 2, 3, 3] and new.count() == 3
    assert isinstance(refused, ValueError)


def test_in_a_transaction_it_takes_effect_at_the_commit(each_backend):
    _, new = queue_of(each_backend, 3)
    with pytest.raises(ConflictError), transaction():
        assert [new.limit(1).claim(state="running")[0].id for _ in range(2)] == [2, 1]
        assert elsewhere(new.limit(1).claim, state="theirs")[0].id == 2
    assert [job.id for job in new] == [1, 0]


def test_a_claim_may_depend_on_other_rows(bank):
    Account, Card = bank.Account, bank.Card
    Card(id=1, accountid=2).save()
    [account] = Account.find(Account.note == "", exists(Card)).include(Account.cards).claim(note="taken")
    assert (account.id, account.note, len(account.cards)) == (2, "taken", 1)


def test_a_claim_that_would_leave_its_rows_in_the_queue_is_refused(each_backend):
    _, new = queue_of(each_backend, 1)
    with pytest.raises(QueryError, match="same rows"):
        new.claim(worker=1)
