"""Each contestant's way to store texts and to find the best 20."""

import asyncio
import statistics
import time
from itertools import count

import psycopg
import redis

import rlj_om
from benchmarks.full_text import data
from benchmarks.report import median_seconds
from rlj_om import Field, JsonModel

BEST = 20
_SAVES = 300
_MOST_OLDER_ROWS = 30_000  # in the table with a member for each word, which takes 9 KB for each text


class Article(JsonModel, index=True):
    id: int = Field(primary_key=True)
    body: str = Field(full_text_search=True)


class MemberForEachWord(JsonModel, index=True):
    """Its `separator` gives it the index that 0.2.0 used for full text: a sorted set of each row's words."""

    id: int = Field(primary_key=True)
    body: str = Field(index=True, separator=" ")


class Unsearched(JsonModel, index=True):
    id: int = Field(primary_key=True)
    body: str


class Ours:
    def __init__(self, url):
        rlj_om.connect(url)
        self.client, self.new_keys = redis.Redis.from_url(url), count(10**7)

    def add(self, rows):
        Article.add([Article(id=number, body=body) for number, body in rows])

    def index_bytes(self):
        names = self.client.scan_iter("*Article:*:body_*", count=10_000)
        return sum(self.client.memory_usage(name, samples=0) for name in names)

    def query(self, words, prefix):
        return Article.find().search(" ".join(words), prefix=prefix).limit(BEST)

    def best(self, words, prefix):
        return self.query(words, prefix).all()

    def matches(self, words, prefix):
        return Article.find().search(" ".join(words), prefix=prefix).count()

    def write(self, model=Article):
        number = next(self.new_keys)
        model(id=number, body=data.text(number)).save()

    def server_seconds(self, model):
        """Return the server's processor time for one save."""

        def used():
            cpu = self.client.info("cpu")
            return cpu["used_cpu_user"] + cpu["used_cpu_sys"]

        self.write(model)
        before = used()
        for _ in range(_SAVES):
            self.write(model)
        return (used() - before) / _SAVES


class RediSearch:
    def __init__(self, url):
        self.call = (client := redis.Redis.from_url(url, protocol=2)).execute_command
        self.client = client
        self.call("FT.CREATE", "articles", "ON", "JSON", "PREFIX", 1, "article:", "SCHEMA", "$.body", "AS", "b", "TEXT")
        self.call("FT.CONFIG", "SET", "MAXPREFIXEXPANSIONS", 100_000)  # or it would leave matches out

    def add(self, rows):
        pipeline = self.client.pipeline(transaction=False)
        for number, body in rows:
            pipeline.execute_command("JSON.SET", f"article:{number}", "$", f'{{"id":{number},"body":"{body}"}}')
        pipeline.execute()

    def index_bytes(self):
        return float(self.client.ft("articles").info()["total_index_memory_sz_mb"]) * 2**20

    def best(self, words, prefix):
        return self.call("FT.SEARCH", "articles", " ".join(words) + "*" * prefix, "SCORER", "BM25", "LIMIT", 0, BEST)

    def matches(self, words, prefix):
        return self.best(words, prefix)[0]

    def write(self):
        self.add([(10**7, data.text(10**7))])


class PostgreSQL:
    def __init__(self, url):
        self.connection = psycopg.connect(url.replace("+psycopg", ""), autocommit=True)
        self.run = self.connection.execute
        words = "words tsvector generated always as (to_tsvector('english', body)) stored"
        self.run(f"create table article (id int primary key, body text, {words})")

    def add(self, rows):
        with self.connection.cursor().copy("copy article (id, body) from stdin") as copy:
            for row in rows:
                copy.write_row(row)

    def index_bytes(self):
        self.run("create index article_words on article using gin (words)")
        self.run("vacuum analyze article")
        sizes = "select pg_relation_size('article_words') + sum(pg_column_size(words)) from article"
        return self.run(sizes).fetchone()[0]

    def _select(self, columns, rest, words, prefix):
        query = f"select {columns} from article, to_tsquery('english', %s) wanted where words @@ wanted {rest}"
        return self.run(query, [" & ".join(words) + ":*" * prefix], prepare=False).fetchall()

    def best(self, words, prefix):
        return self._select("id, body", f"order by ts_rank(words, wanted) desc limit {BEST}", words, prefix)

    def matches(self, words, prefix):
        return self._select("count(*)", "", words, prefix)[0][0]

    def write(self):
        self.run("update article set body = body where id = 0")


class Session:
    def __init__(self, contestant, url):
        self.store = {"PostgreSQL": PostgreSQL, "RediSearch": RediSearch}.get(contestant, Ours)(url)

    def load(self, texts):
        """Store the texts, and return the bytes of their index."""
        for rows in data.batches(texts):
            self.store.add(rows)
        return self.store.index_bytes()

    def matches(self, search):
        return self.store.matches(*data.SEARCHES[search])

    def idle(self, search):
        return median_seconds(lambda: self.store.best(*data.SEARCHES[search]), budget=0.25)

    def after_writes(self, search):
        times = []
        for _ in range(7):
            self.store.write()
            start = time.perf_counter()
            self.store.best(*data.SEARCHES[search])
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def with_asyncio(self, search):
        if not isinstance(self.store, Ours):  # the peers keep their blocking clients
            return self.idle(search)
        with asyncio.Runner() as runner:
            return median_seconds(lambda: runner.run(self.store.query(*data.SEARCHES[search]).aall()), budget=0.25)

    def save_costs(self):
        for rows in data.batches(min(Article.find().count(), _MOST_OLDER_ROWS)):
            MemberForEachWord.add([MemberForEachWord(id=number, body=body) for number, body in rows])
        return [self.store.server_seconds(model) for model in (Article, MemberForEachWord, Unsearched)]
