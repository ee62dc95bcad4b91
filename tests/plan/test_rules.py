"""Logical plans, and what each rewrite rule makes of them."""

import pytest

from rlj_om import exists, func
from rlj_om.expr import wording
from rlj_om.plan import rules
from tests.support.plans import Farm, Goat, Shot, lines, rewritten

KEY = Goat.farmid == Farm.id


def test_operators_come_in_sqls_order():
    herds = Farm.find(Farm.town == "a").left_join(Goat).group_by(Farm.name).having(func.count() > 1)
    assert rewritten(herds.select(func.sum(Goat.kg * 2)).distinct().limit(3)) == lines("""
        Select sum(Goat.kg * ?)
          Sort by sum(Goat.kg * ?)
            Drop repeated rows
              Keep rows where count() > ?
                Group by Farm.name
                  Keep rows where Farm.town == ?
                    Left join on Goat.farmid == Farm.id
                      Scan Farm
                      Scan Goat
    """)


def test_filters_go_down_as_far_as_they_mean_the_same():
    joined = Farm.find().left_join(Goat, Goat.kg > 1, Farm.town == "a").join(Shot, Shot.vet == "b", Farm.id > 5)
    assert rewritten(joined.where(Farm.name == "c", Goat.kg == None), rules.push_down_filters)[1:] == [
        "  Keep rows where Goat.kg is NULL",
        "    Join on Shot.goatid == Goat.id",
        "      Left join on Goat.farmid == Farm.id and Farm.town == ?",
        "        Scan Farm, keeping those where Farm.id > ? and Farm.name == ?",
        "        Scan Goat, keeping those where Goat.kg > ?",
        "      Scan Shot, keeping those where Shot.vet == ?",
    ]


@pytest.mark.parametrize(
    ("condition", "inner"),
    [
        (Goat.kg + 1 > 5, True),
        (Goat.kg != None, True),
        (func.length(Goat.colour) >> [1], True),
        ((Goat.kg > 5) | (Goat.colour == "a"), True),
        ((Goat.kg > 5) | (Farm.town == "a"), False),
        (Goat.kg == None, False),
        (Goat.kg >> [], False),
        (Goat.id >> Shot.find().select(Shot.goatid), False),
        (~exists(Shot), False),
        (func.coalesce(Goat.kg, 0) < 5, False),
        (func.case((Goat.kg > 5, 1), else_=0) == 0, False),
    ],
    ids=lambda item: wording.term(item._node) if hasattr(item, "_node") else item,
)
def test_a_left_join_is_inner_if_its_nulls_are_refused(condition, inner):
    join = rewritten(Farm.find().left_join(Goat).where(condition), rules.left_join_to_inner)[2]
    assert join.strip() == f"{'Join' if inner else 'Left join'} on Goat.farmid == Farm.id"


def test_what_each_arm_of_an_or_has_is_taken_out():
    heavy, local = Goat.kg > 5, Farm.town == "a"
    for condition, expected in (
        (
            (KEY & heavy) | (local & (Farm.id == Goat.farmid)),
            "Goat.farmid == Farm.id and (Goat.kg > ? or Farm.town == ?)",
        ),
        ((KEY & heavy) | KEY, "Goat.farmid == Farm.id"),
        ((KEY & heavy) | local, "((Goat.farmid == Farm.id and Goat.kg > ?) or Farm.town == ?)"),
    ):
        assert rewritten(Farm.find().join(Goat, on=condition), rules.factor_or)[1] == f"  Join on {expected}"


def test_an_or_over_two_tables_gives_each_a_filter_that_it_implies():
    either = ((Farm.name == "a") & (Goat.kg > 1)) | (Farm.name == "b")
    assert rewritten(Farm.find().join(Goat).where(either), rules.rewrite)[-2:] == [
        "      Scan Farm, keeping those where (Farm.name == ? or Farm.name == ?)",
        "      Scan Goat",
    ]
    nested = ((Goat.kg > 1) & ((Farm.name == "a") | ((Farm.id == 1) & (Goat.kg < 9)))) | (Farm.town == "b")
    assert rewritten(Farm.find().join(Goat).where(nested), rules.rewrite)[-2] == (
        "      Scan Farm, keeping those where (Farm.name == ? or Farm.id == ? or Farm.town == ?)"
    )
    with_null = ((Goat.kg > 1) & (Farm.name << ["a", None])) | (Farm.town == "b")
    assert rewritten(Farm.find().join(Goat).where(with_null), rules.rewrite)[-2] == (
        "      Scan Farm, keeping those where (Farm.name in ? or unknown or Farm.town == ?)"
    )


def test_in_becomes_exists_where_listing_the_values_would_cost_more():
    owners = Goat.find().select(Goat.farmid)
    for conditions, expected in (
        ([Farm.id << owners.where(Goat.colour == Farm.name)], "exists(Goat)"),
        ([Farm.id << owners, Farm.id == 1], "exists(Goat) and Farm.id == ?"),
        ([Farm.id << owners], "Farm.id in (select Goat.farmid from Goat)"),
        ([Farm.id << owners.where(KEY).limit(1)], "Farm.id in (select Goat.farmid from Goat)"),
        ([Farm.id >> owners.where(KEY)], "not(Farm.id in (select Goat.farmid from Goat))"),
    ):
        assert rewritten(Farm.find(*conditions), rules.in_to_exists)[1] == f"  Keep rows where {expected}"


def test_a_nested_exists_is_merged_if_it_names_the_outer_row():
    for condition, expected in (
        (exists(Shot, on=exists(Goat, KEY, Goat.id == Shot.goatid)), "exists(Shot, Goat)"),
        (exists(Shot, on=~exists(Goat, KEY, Goat.id == Shot.goatid)), "exists(Shot)"),
        (exists(Goat, exists(Shot)), "exists(Goat)"),
    ):
        assert rewritten(Farm.find(condition), rules.merge_nested_exists)[1] == f"  Keep rows where {expected}"
