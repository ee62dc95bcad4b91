"""With `separator`, a comparison looks for items in a text, as in redis-om."""

import pytest
import redis_om

import rlj_om
from rlj_om import Field, HashModel, JsonModel
from tests.support.hash_models import base

TAGS = ["red", "red, blue", "Blue,green,", "", None, "reddish", "red|blue"]


@pytest.mark.parametrize(
    ("model", "field"),
    [
        (HashModel, Field(index=True, separator=",")),
        (JsonModel, redis_om.Field(index=True, separator=",")),
        (JsonModel, Field(separator=",", full_text_search=True)),
    ],
)
def test_comparisons_look_for_items(each_backend, model, field):
    class Post(base(each_backend, model)):
        tags: str | None = field

    Post.add([Post(pk=str(number), tags=tags) for number, tags in enumerate(TAGS)])
    other = rlj_om.alias(Post)
    for query, keys in [
        (Post.find(Post.tags == "red"), "01"),
        (Post.find(Post.tags == "blue,red"), "1"),
        (Post.find(Post.tags == ""), "3"),
        (Post.find(Post.tags == None), "4"),
        (Post.find(Post.tags != "red"), "2356"),
        (Post.find(Post.tags << ["green", "blue"]), "12"),
        (Post.find(Post.tags >> ["green", "blue"]), "0356"),
        (Post.find(Post.tags << []), ""),
        (Post.find(Post.tags % "blue"), "126"),
        (Post.find().join(other, on=(other.pk == Post.pk) & (other.tags == "green")).select(Post.pk), "2"),
    ]:
        assert "".join(sorted(row.pk for row in query)) == keys
    assert Post.get_or_create(tags="blue")[1]
    assert rlj_om.sql("SELECT count(*) FROM Post WHERE tags != 'red'", models=[Post]) == [(6,)]
    assert rlj_om.check(Post) == []


def test_the_items_are_indexed_and_follow_the_rule_of_case(each_backend):
    class Post(base(each_backend, JsonModel)):
        tags: str = Field(index=True, separator=";", case_sensitive=False)

    Post(tags="Red; BLUE").save()
    query = Post.find(Post.tags == "bLue")
    assert (len(query.all()), "words index" in query.explain()) == (1, True)
