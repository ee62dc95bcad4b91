"""The forum on this library."""

import rlj_om
from tests.support.forum import SMALL_TENANT, Forum, key_of


class Contestant:
    def __init__(self, url):
        rlj_om.connect(url)
        self.forum = Forum(rlj_om.JsonModel)

    def add_tenants(self, topic_counts):
        self.forum.add_tenants(topic_counts)

    def write(self, title):
        Topic = self.forum.Topic
        Topic.find(Topic.id == key_of(SMALL_TENANT, 1)).update(title=title)

    def run(self, name):
        return getattr(self.forum, name)().all()

    async def arun(self, name):
        return await getattr(self.forum, name)().aall()

    def rows_read(self, name):
        with rlj_om.trace() as calls:
            self.run(name)
        return sum(call.rows_read for call in calls)
