"""Eight forked processes at once. Each inherits a connection and a writer's name that it must not use."""

import multiprocessing
import random
from contextlib import suppress

from rlj_om import ConflictError, ForeignKeyError, UniqueError, exists, transaction

PROCESSES = 8


def race(work):
    """The result of `work(number)` in each process."""
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(PROCESSES), context.SimpleQueue()

    def main(number):
        start.wait()
        try:
            results.put((number, work(number)))
        except Exception as error:
            results.put((number, AssertionError(repr(error))))

    processes = [context.Process(target=main, args=[number]) for number in range(PROCESSES)]
    for process in processes:
        process.start()
    outcomes = [outcome for _, outcome in sorted(results.get() for _ in processes)]
    for process in processes:
        process.join()
    assert [outcome for outcome in outcomes if isinstance(outcome, AssertionError)] == []
    return outcomes


def test_no_increment_is_lost(lone_shop):
    Order = lone_shop.Order
    order = Order(id=1).save()

    def by_reading():
        while True:
            with suppress(ConflictError):
                read = Order.get(1)
                return read.update(hits=read.hits + 1)

    def work(number):
        ways = [lambda: order.update(hits=Order.hits + 1), lambda: Order.find().update(hits=Order.hits + 1), by_reading]
        for turn in range(45):
            ways[(number + turn) % 3]()

    race(work)
    assert Order.get(1).hits == 360


def test_each_unique_value_has_one_winner(lone_shop):
    Client = lone_shop.Client
    Client(id=-1).save()

    def work(number):
        won = []
        for value in range(50):
            with suppress(UniqueError):
                won.append(Client(id=number * 100 + value, email=str(value)).save().id)
        return won

    winners = sorted(key for won in race(work) for key in won)
    assert sorted(key % 100 for key in winners) == list(range(50))
    assert [client.id for client in Client.find(Client.id >= 0).sort_by("id")] == winners


def test_each_job_is_claimed_once(lone_shop):
    Order = lone_shop.Order
    Order.add(Order(id=n) for n in range(40))

    def work(number):
        claimed = 0
        while Order.find(Order.status == "open").limit(1).update(status=str(number)):
            claimed += 1
        return claimed

    assert race(work) == [Order.find(Order.status == str(number)).count() for number in range(PROCESSES)]


def test_inserting_children_against_deleting_parents_leaves_no_orphan(lone_shop):
    Client, Order, Line = lone_shop.models
    Client.add(Client(id=n) for n in range(60))
    Order.add(Order(id=n) for n in range(60))

    def work(number):
        done, chance = [], random.Random(number)
        for parent in range(60):
            key = 1000 * (number + 1) + parent
            with suppress(ForeignKeyError):
                if chance.random() < 0.5:
                    Order.delete(parent)  # cascades
                    done += [("deleted", parent)] * Client.delete(parent)  # is restricted
                else:
                    with transaction() as tx:
                        tx.save(Order(id=key, clientid=parent))
                        tx.save(Line(id=key, orderid=key))
                    done.append(("inserted", key))
                    Line(id=-key, orderid=parent).save()
        return done

    done = [event for events in race(work) for event in events]
    deleted, inserted = ({key for what, key in done if what == kind} for kind in ("deleted", "inserted"))
    assert deleted and inserted
    assert {client.id for client in Client.find()} == set(range(60)) - deleted
    assert {order.id for order, _ in Order.find().join(Client)} == inserted
    assert Order.find(Order.clientid != None, ~exists(Client)).all() == Line.find(~exists(Order)).all() == []
