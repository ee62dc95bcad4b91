"""Tokens sort as their values do, and the scripts make the same ones as Python."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rlj_om import Field
from rlj_om.schema.values import kinds
from tests.support.lookup_tables import id_pairs, model

AWKWARD_TEXT = st.text("\0\1\2\3a\x7f\x80\uffff\U0010ffff", max_size=4)
VALUES = {
    kinds.INT: st.integers() | st.integers(-120, 120) | st.builds(pow, st.sampled_from([10, -10]), st.integers(38, 44)),
    kinds.FLOAT: st.floats(allow_nan=False),
    kinds.DECIMAL: st.decimals(allow_nan=False)
    | st.builds("{}E{}".format, st.integers(-120, 120), st.integers(-45, 45) | st.integers(-(10**17), 10**17)),
    kinds.BOOL: st.booleans(),
    kinds.TEXT: st.text() | AWKWARD_TEXT,
    kinds.BYTES: st.binary(max_size=4),
    kinds.DATETIME: st.datetimes(timezones=st.none() | st.timezones()),
    kinds.DATE: st.dates(),
    kinds.TIME: st.times(),
    kinds.TIMEDELTA: st.timedeltas(),
    kinds.IP: st.ip_addresses(),
}


@settings(max_examples=60)
@given(st.data())
def test_members_sort_as_their_values_whatever_the_keys(data):
    for kind, strategy in VALUES.items():
        values = [kind.plain(value) for value in data.draw(st.lists(strategy, min_size=2, max_size=5))]
        for a in values:
            assert "\0" not in kind.token(a)
            assert kind.token(a) > kinds.NULL_TOKEN
            for b in values:
                assert (kind.token(a) == kind.token(b)) == (a == b)
                assert a >= b or f"{kind.token(a)}\0\U0010ffff".encode() < f"{kind.token(b)}\0".encode()


def test_a_join_inside_redis_finds_every_key(each_backend):
    numbers = [0, 1, 10, 101, 1200, -1, -10, 10**14, 10**15 + 1, 2**53 - 1, 2**53, 2**53 + 1, 10**30]
    texts = ["", "a", "A", "a ", "a\0", "a\1", "a\2", "\\", "a\\,b", "a,b", "я😀", "rlj:a", "index:hash", "0", "$k1"]
    Base = each_backend.base()
    for kind, keys in ((int, numbers), (str, texts)):
        Left = model(each_backend, Base, f"Left{kind.__name__}", value=kind)
        Right = model(each_backend, Base, f"Right{kind.__name__}", value=(kind, Field(index=True)))
        for Side in (Left, Right):
            Side.add([Side(id=n, value=key) for n, key in enumerate(keys)])

        query = Left.find().left_join(Right, Left.value == Right.value)
        assert "inside Redis" in query.explain()
        assert id_pairs(query) == [(n, n) for n in range(len(keys))]
