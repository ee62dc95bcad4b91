"""Random statements in the shapes that are rewritten before they run, which a free draw would seldom meet.

They read the tables of `drawn_statements`.
"""

from tests.support.drawn_statements import COLUMNS, Drawer

SHOP, SALE, OTHER = (
    {f"{alias}.{name}": kind for name, kind in COLUMNS[table].items()}
    for alias, table in (("p", "shop"), ("s", "sale"), ("o", "sale"))
)
COMPUTED_KEYS = ["upper(s.t)", "length(s.t)", "s.shopid % 2", "s.shopid is null", "s.flag + 1"]


class ReportDrawer(Drawer):
    """In its statements `p` is a shop, and `s` and `o` are sales."""

    def statement(self):
        return self.pick([self.totals, self.regrouped, self.distinct, self.unmatched, self.extremes])()

    def further(self, scope, word="and"):
        """A condition, or more often none."""
        return f" {word} {self.condition(scope, 0)}" if self.chance(0.35) else ""

    def sales(self):
        """The sales, perhaps through a subquery."""
        return f"(select * from sale o{self.further(OTHER, 'where')}) s" if self.chance(0.3) else "sale s"

    def joined(self, join=None):
        link = self.pick(["s.shopid = p.id", "s.shopid = p.id", "s.shopid = p.n", "s.t = p.t"])
        return f"shop p {join or self.pick(['join', 'left join'])} {self.sales()} on {link}{self.further(SALE)}"

    def total(self):
        column = self.pick(["s.n", "s.d"])
        return self.pick(["count(*)", f"count({column})", f"sum({column})", "avg(s.n)", self.aggregate(SALE, "int")])

    def totals(self):
        """The totals of the sales that each shop, or some shops, lead to."""
        first, second, further = self.total(), self.total(), self.further(SALE)
        own_sales = f"{self.sales()} where s.shopid = p.id{further}"
        return self.pick(
            [
                f"select p.id, (select {first} - {second} from {own_sales}) from shop p",
                f"select p.id % 3, {first}, {second} from {self.joined()}{self.further(SHOP, 'where')} group by 1",
                f"select {first} from sale s where s.shopid in (select p.n + 1 from shop p){further}",
            ]
        )

    def regrouped(self):
        """Totals by a computed value."""
        return f"select {self.pick(COMPUTED_KEYS)}, {self.total()} from {self.sales()} group by 1"

    def distinct(self):
        """Distinct computed values, perhaps beside a window, which has to see every row."""
        beside = self.pick(["", ", count(*) over ()", ", sum(s.shopid) over ()", ", rank() over (order by s.t)"])
        return f"select distinct {self.pick(COMPUTED_KEYS)}{beside} from {self.sales()}"

    def unmatched(self):
        """The shops that have no match."""
        values = f"select s.{self.pick(['shopid', 'n'])} from {self.sales()}{self.further(SALE, 'where')}"
        return self.pick(
            [
                f"select upper(p.t), s.id from {self.joined('left join')} where {self.pick(list(SALE))} is null",
                f"select upper(p.t) from shop p where p.{self.pick(['id', 'n'])} not in ({values})",
                f"select n from shop {self.pick(['except', 'intersect'])} {values}",
            ]
        )

    def extremes(self):
        """The sales that have the greatest or least value of their group."""
        group, value = self.pick([("shopid", "n"), ("shopid", "n"), ("flag", "at"), ("t", "id")])
        extreme, beyond = self.pick([(f"max(o.{value})", ">"), (f"min(o.{value})", "<")])
        same_group = f"from sale o where o.{group} = s.{group}{self.further(OTHER)}"
        groups = f"select o.{group}, {extreme} from sale o{self.further(OTHER, 'where')} group by 1"
        test = self.pick(
            [
                f"s.{value} = (select {extreme} {same_group})",
                f"not exists (select 1 {same_group} and o.{value} {beyond} s.{value})",
                f"(s.{group}, s.{value}) in ({groups})",
            ]
        )
        rows = self.pick([f"{self.sales()} where", f"{self.joined()} where", f"{self.joined()} and"])
        return f"select {self.pick(['s.id', 's.id, upper(s.t)', 'count(*)'])} from {rows} {test}"
