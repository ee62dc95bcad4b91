from pathlib import Path

from tests.redis_om.differences import DIFFERENCES


def test_the_manual_lists_each_difference_from_redis_oms_tests():
    page = (Path(__file__).parents[2] / "docs/guides/from-redis-om.md").read_text()
    assert [name for name in DIFFERENCES if f"\n| {name} |" not in page] == []
