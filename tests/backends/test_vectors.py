"""`knn=`, against brute force."""

import math
import time
from array import array
from random import Random

import pytest

import rlj_om
from rlj_om import Field, KNNExpression, QueryError, StorageError, VectorFieldOptions, exists
from tests.support import servers
from tests.support.databases import Database
from tests.support.lookup_tables import id_pairs, ids, model, stages, stock_model

DISTANCES = {
    "L2": lambda a, b: math.dist(a, b) ** 2,
    "IP": lambda a, b: 1 - sum(x * y for x, y in zip(a, b, strict=True)),
    "COSINE": lambda a, b: 1 - sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b),
}


def songs(db, base, metric="L2", size="FLOAT32", algorithm="flat", kind=list[float] | None):
    options = getattr(VectorFieldOptions, algorithm)(
        VectorFieldOptions.TYPE[size], 3, VectorFieldOptions.DISTANCE_METRIC[metric]
    )
    return model(
        db,
        base,
        "Song",
        sound=(kind, Field(vector_options=options)),
        genre=(int, Field(default=0, index=True)),
        score=(float | None, None),
    )


def knn(Song, k, target, size="FLOAT32"):
    packed = array("f" if size == "FLOAT32" else "d", target).tobytes()
    return KNNExpression(k=k, vector_field=Song.sound, score_field=Song.score, reference_vector=packed)


@pytest.mark.parametrize(("size", "algorithm"), [("FLOAT32", "flat"), ("FLOAT64", "flat"), ("FLOAT32", "hnsw")])
@pytest.mark.parametrize("metric", DISTANCES)
def test_the_nearest_that_meet_the_filter(search_db, page_budget, metric, size, algorithm):
    random, Song = Random(1), songs(search_db, search_db.base(), metric, size, algorithm)

    def vector():
        return [random.uniform(-1, 1) for _ in range(3)]

    def fields(n):
        return {"sound": vector() if n % 10 else None, "genre": n % 7, "score": None}

    count = 60 if algorithm == "flat" else 9  # a larger graph gives approximate answers
    for rows in stages(search_db, Song, fields, random, page_budget, count):
        for k in (1, 5, 100, 20_000):
            target = vector()
            ranked = sorted((DISTANCES[metric](row.sound, target), row.id) for row in rows if row.sound)
            found = Song.find(knn=knn(Song, k, target, size)).all()
            assert ids(found) == [key for _, key in ranked[:k]]
            assert [song.score for song in found] == pytest.approx([score for score, _ in ranked[:k]], abs=1e-5)
            filtered = Song.find(Song.genre == 3, knn=knn(Song, k, target, size))
            assert ids(filtered) == [key for _, key in ranked if key % 7 == 3][:k]


def test_as_the_root_of_a_join(search_db, traffic):
    Base = search_db.base()
    Song = songs(search_db, Base)
    Play = model(search_db, Base, "Play", songid=(int, Field(foreign_key=Song.id)))
    Song.add([Song(id=n, sound=[n, 0, 0], genre=n // 1990) for n in range(2000)])
    Play.add([Play(id=1, songid=5), Play(id=2, songid=5), Play(id=3, songid=9)])
    near = knn(Song, 2, [5.2, 0, 0])

    query = Song.find(knn=near).left_join(Play)
    assert "vector index on sound" in query.explain()
    assert id_pairs(traffic.of(query)) == [(5, 1), (5, 2), (6, -1)]
    assert traffic.rows == 4
    assert ids(Song.find(exists(Play), knn=near)) == [5, 9]
    assert ids(Song.find(knn=near).where(exists(Play))) == [5]
    assert ids(Song.find(knn=near).sort_by("-score")) == [6, 5]
    assert (Song.find(knn=near).count(), Song.find(knn=near).first().id) == (2, 5)
    assert ids(traffic.of(Song.find(Song.genre == 1, knn=near))) == [1990, 1991]
    assert traffic.rows < 300


def test_a_row_with_several_vectors_is_as_near_as_its_nearest(search_db):
    Song = songs(search_db, search_db.base(), kind=list[list[float]])
    Song.add([Song(id=1, sound=[[9, 0, 0], [1, 0, 0]]), Song(id=2, sound=[[2, 0, 0]]), Song(id=3, sound=[])])

    assert [(song.id, song.score) for song in Song.find(knn=knn(Song, 2, [0, 0, 0]))] == [(1, 1), (2, 4)]


@pytest.mark.parametrize("sound", [[], [1, 2], [1, 2, 3, 4], [0, 0, 0], [1e300, 0, 0]])
def test_a_vector_that_would_spoil_the_index_is_refused(search_db, sound):
    Song = songs(search_db, search_db.base(), "COSINE")

    with pytest.raises(StorageError, match=r"Song\.sound of Song 2 must be 3 numbers"):
        Song.add([Song(id=1, sound=[1, 2, 3]), Song(id=2, sound=sound)])
    assert Song.find().count() == 0


def test_a_zero_vector_from_another_writer_hides_no_neighbour(search_db):
    Song = songs(search_db, search_db.base(), "COSINE")
    Song.find().count()
    stock_model(search_db, Song)(id=0, sound=[0, 0, 0], genre=0, score=None).save()
    Song.add([Song(id=n, sound=[1, 9 - n, 0]) for n in range(1, 10)])

    assert ids(Song.find(knn=knn(Song, 2, [1, 0, 0]))) == [9, 8]


def test_expired_neighbours_are_replaced():
    with servers.start("modules", "--enable-debug-command", "local") as server, rlj_om.connected(server.url):
        db = Database(server.url, server, False, 1)
        Song = songs(db, db.base())
        Song.add([Song(id=n, sound=[n, 0, 0]) for n in range(9)])
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        server.call("PEXPIRE", Song.make_primary_key(0), 1)
        time.sleep(0.01)

        assert ids(Song.find(knn=knn(Song, 2, [0, 0, 0]))) == [1, 2]


@pytest.mark.parametrize("target", [[1, 2], [0, 0, 0], [math.nan, 1, 1], [math.inf, 1, 1]])
def test_a_bad_reference_vector(search_db, target):
    Song = songs(search_db, search_db.base(), "COSINE")

    with pytest.raises(QueryError, match=r"reference vector for Song\.sound"):
        Song.find(knn=knn(Song, 1, target)).all()


def test_buckets_store_vectors_and_refuse_knn(search_db):
    with rlj_om.connected(search_db.url, backend="buckets"):
        Song = songs(search_db, search_db.base())
        song = Song(id=1, sound=[1, 2, 3]).save()

        assert Song.find().all() == [song]
        with pytest.raises(QueryError, match="knn= needs RediSearch, but Song is on the buckets backend"):
            Song.find(knn=knn(Song, 1, [1, 2, 3])).all()


@pytest.mark.parametrize("change", ["update", "claim"])
def test_changing_the_nearest_rows_does_not_store_their_scores(search_db, change):
    Song = songs(search_db, search_db.base())
    Song.add([Song(id=n, sound=[n, 0, 0]) for n in (1, 2, 3)])
    getattr(Song.find(knn=knn(Song, 2, [0, 0, 0])).where(Song.genre == 0), change)(genre=1)
    assert [(song.genre, song.score) for song in Song.find().sort_by("id")] == [(1, None), (1, None), (0, None)]
