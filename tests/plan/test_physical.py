"""Physical plans: where a query starts, the order of its joins, and the indexes that they take."""

import pytest

from rlj_om import asc, exists, func
from rlj_om.expr import wording
from tests.support.plans import Farm, Goat, Shot, lines, physical, plans

KEY = Goat.farmid == Farm.id


def outline(query):
    """Each plan's steps, without how they read."""
    return [[line.split(",")[0].split(" on ")[0].split(" (b")[0] for line in plan] for plan in physical(query)]


@pytest.mark.parametrize(("backend", "index"), [("search", "RediSearch index"), ("buckets", "buckets")])
def test_a_join_takes_its_backends_index(backend, index):
    assert physical(Farm.find(Farm.id == 1).left_join(Goat, Goat.colour == "a").sort_by(Goat.kg), backend) == [
        [
            f"Read Farm ({backend}) through the primary key, keeping those where Farm.id == ?",
            f"Left join Goat on Goat.farmid == Farm.id, through the {index} on farmid, inside Redis, "
            "keeping those where Goat.colour == ?",
            "Sort by Goat.kg, Farm.id, Goat.id",
        ]
    ]


def test_each_indexed_filter_is_a_place_to_start():
    joined = Farm.find().join(Goat).join(Shot).where(Farm.name == "a", Shot.batch == "b")
    assert outline(joined) == [["Read Farm", "Join Goat", "Join Shot"], ["Read Shot", "Join Goat", "Join Farm"]]
    assert outline(joined.where(Goat.id == 1)) == [["Read Goat", "Join Farm", "Join Shot"]]


def test_a_key_in_each_arm_of_an_or_is_the_joins_key():
    [[_, join]] = physical(Farm.find().join(Goat, on=(KEY & (Goat.colour == "a")) | (KEY & (Farm.town == "b"))))
    assert "through the buckets on farmid" in join


def test_the_order_of_a_subquerys_tables_does_not_matter():
    vet = Shot.vet == "a"
    for condition in (
        exists(Shot, vet, on=exists(Goat, KEY, Goat.id == Shot.goatid)),
        exists(Shot.find(vet).join(Goat).where(KEY)),
        exists(Goat.find(KEY).join(Shot, vet)),
    ):
        [[read, _, first, second, _]] = outline(Farm.find(condition))
        assert (read, first, second) == ("Read Farm", "  Join Goat", "  Join Shot")


def test_a_query_can_start_deep_inside_an_exists():
    inside, outside = outline(Farm.find(exists(Goat, exists(Shot, Shot.batch == "a"))))
    assert inside == ["Read Shot", "Join Goat", "Join Farm", "Keep each Farm once"]
    assert outside[0] == "Read Farm"  # in case there are few farms


def test_a_selected_subquery_is_worked_out_only_for_the_page():
    heaviest = Goat.find(KEY).select(Goat.colour).sort_by("-kg").scalar()
    assert outline(Farm.find().sort_by("town").limit(3).select(Farm.name, heaviest)) == [
        lines("""
            Read Farm
            Sort by Farm.town
            Work out (select Goat.colour from Goat) for each row
              Join Goat
              Sort by Goat.kg descending
        """)
    ]


def test_an_uncorrelated_subquery_runs_first():
    average = Goat.find().select(func.avg(Goat.kg)).scalar()
    found = plans(Farm.find(exists(Goat, Goat.kg > average)).select(Farm.name, average))
    assert set(map(wording.term, found.subqueries)) == {"(select avg(Goat.kg) from Goat)"} and not hasattr(
        found, "candidates"
    )


def test_moving_nulls_keeps_an_indexs_order_where_there_are_none():
    by_weight = Goat.find().sort_by(asc(Goat.kg).nulls_last()).limit(3)
    for query in (Farm.find().sort_by(asc(Farm.name).nulls_last()).limit(3), by_weight.where(Goat.kg > 1)):
        [[read, sort]] = physical(query)
        assert "in order" in read and "NULL" not in sort


def test_a_condition_that_is_never_true_reads_nothing():
    assert "through nothing" in physical(Farm.find(Farm.town << []))[0][0]
