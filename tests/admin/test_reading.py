"""Lists and rows."""

import html
import re

import rlj_om
from rlj_om import EmbeddedJsonModel, Field
from rlj_om.admin import counting, listing
from tests.support.admin import AdminClient, words


def test_a_list_is_sorted_filtered_searched_and_paged(shop):
    keys = shop.web.keys
    assert "Order 30 rows" in words(shop.web.get(""))
    assert keys("Order") == [str(number) for number in range(1, 26)]
    assert keys("Order", page=2, sort="total__asc") == ["5", "4", "3", "2", "1"]
    by_pages = [keys("Order", sort="clientid__desc", page_size=10, page=page) for page in (1, 2, 3, 4)]
    assert [int(key) for page in by_pages for key in page] == [*range(29, 0, -2), *range(30, 0, -2)]
    assert keys("Order", filter="clientid__eq=1 AND total__gte=94") == ["2", "4", "6"]
    assert keys("Order", filter="id__lt=2 OR total__eq=70") == ["1", "30"]
    assert keys("Client", filter='name__eq="Маша, Jr"') == keys("Client", filter="email__is_null") == ["2"]
    assert keys("Client", q="мАШ") == keys("Client", q="2") == ["2"]
    assert keys("Client", q="%") == keys("Order", q="word") == keys("Order", page=10**30) == []
    assert shop.web.get("Client/suggest", params={"q": "vas"}).json() == [["1", "Client 1: Vasya"]]


def test_bad_addresses_get_an_explanation(shop):
    response = shop.web.get("Order/list", params={"filter": "total__eq=lots"})
    assert (response.status_code, "The filter on total is not valid" in response.text) == (400, True)
    for page in ("Order/detail?pk=x", "Order/edit?pk=99", "Line/detail?pk=2", "Order/delete?pk=99", "Odrer/list"):
        assert shop.web.get(page).status_code == 404


def test_a_row_links_to_its_parents_and_children(shop):
    def follow(page, text):
        [address] = re.findall(rf'<a href="([^"]*)">{re.escape(text)}</a>', page.text)
        return shop.web.get(html.unescape(address))

    order = shop.web.get("Order/detail?pk=2")
    assert "Order (15)" in follow(order, "Client 1: Vasya").text
    keys = re.findall(r'data-sa-pk="([^"]*)"', follow(order, "Line (2)").text)
    titles = [words(shop.web.get("Line/detail", params={"pk": key})) for key in keys]
    assert ["Line 2, a,b/c" in title for title in titles] == [False, True]


def test_a_large_list_asks_before_it_reads_every_row(shop, monkeypatch):
    monkeypatch.setattr(counting, "_PATIENCE_SECONDS", 60)
    assert "There is no index on total." in words(shop.web.get("Order/list"))
    monkeypatch.setattr(listing, "MOST_ROWS_SCANNED_UNASKED", 20)
    for parameters in ({"sort": "total__asc"}, {"filter": "total__lt=72"}, {"filter": "id__eq=1 OR total__lt=72"}):
        assert shop.web.keys("Order", **parameters) == []
        assert "total, so this list reads 30 rows. Read them" in words(shop.web.get("Order/list", params=parameters))
        assert "30" in shop.web.keys("Order", **parameters, scan="yes")
    assert shop.web.keys("Order", filter="clientid__eq=1 AND total__lt=72") == ["30"]

    monkeypatch.setattr(listing, "MOST_ROWS_SCANNED_UNASKED", 1)
    assert (shop.web.keys("Client", q="Vas"), shop.web.keys("Client", q="sya")) == (["1"], [])
    assert shop.web.keys("Client", q="sya", scan="yes") == ["1"]


def test_full_text_fields_are_searched_by_relevance(each_backend):
    class Post(each_backend.base(), index=True):
        author: str = ""
        body: str = Field(full_text_search=True)

    class Entry(EmbeddedJsonModel):
        body: str = Field(full_text_search=True, exclude=True, stored=True)

    class Diary(Post.__base__, index=True):
        title: str = Field(default="", full_text_search=True)
        entry: Entry

    bodies = ["a long story with one crash in the middle of it", "Crashes, crashes", "café"]
    Post.add(Post(pk=str(number), author=f"user{number}", body=body) for number, body in enumerate(bodies))
    Diary.create(entry=Entry(body="crash"))
    with AdminClient(Post, Diary) as web:
        assert web.keys("Post", q="crash") == ["1", "0"]
        assert web.keys("Post", q="crash", sort="author__asc") == ["0", "1"]
        assert web.keys("Post", q="crash -story") == ["1"]
        assert web.keys("Post", q="CAFE") == web.keys("Post", q="user2") == ["2"]
        assert web.keys("Post", q='"(*') == web.keys("Diary", q="crash") == []


def test_a_slow_count_is_cut_short(shop, monkeypatch):
    monkeypatch.setattr(counting, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(listing, "MOST_ROWS_SCANNED_UNASKED", 12)
    monkeypatch.setattr(listing, "count_quickly", lambda query, bound=12: counting.count_quickly(query, bound))
    pages = [words(shop.web.get(f"Order/list?page_size=10&page={page}")) for page in (2, 3)]
    assert "11 to 20 of more than 20 entries Previous Next" in pages[0]
    assert "21 to 30 of 30 entries" in pages[1]
    assert "reads more than 12 rows. Read them" in words(shop.web.get("Order/list?sort=total__asc"))


def test_no_list_reads_more_of_a_larger_table(each_backend, monkeypatch):
    monkeypatch.setattr(counting, "_PATIENCE_SECONDS", 60)

    class Part(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)

    def costs(web, rows):
        Part.add(Part(id=number, name=f"part {number:04}") for number in range(Part.find().count(), rows))
        lists = ["", f"page={rows // 25}", f"page={rows // 50}", "sort=name__desc", "filter=id__gt=10"]
        found = []
        for page in (*(f"list?{text}" for text in lists), "suggest"):
            web.get(f"Part/{page}")
            del calls[:]
            assert "Read them" not in web.get(f"Part/{page}").text
            found.append(sum(call.rows_read for call in calls))
        return found

    with AdminClient(Part) as web, rlj_om.trace() as calls:
        assert costs(web, 200) == costs(web, 800) == [25, 25, 25, 25, 25, 20]


def test_a_page_that_indexes_do_not_settle_asks_first(each_backend, monkeypatch):
    class Part(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        kind: int = Field(index=True)
        size: int = Field(index=True)

    Part.add(Part(id=number, kind=0, size=-number) for number in range(5000))
    monkeypatch.setattr(listing, "MOST_ROUND_TRIPS_UNASKED", -2)
    order = ["kind__asc", "size__asc"]
    with AdminClient(Part) as web:
        assert "No one index leads to this page" in words(web.get("Part/list", params={"sort": order}))
        assert web.keys("Part", sort=order) == []
        assert web.keys("Part", sort=order, scan="yes")[:2] == ["4999", "4998"]


def test_any_text_is_shown_as_text_and_can_be_a_key(each_backend):
    class Page(each_backend.base(), index=True):
        title: str = Field(primary_key=True)
        tags: list[str] = []

    class Edit(Page.__base__, index=True):
        title: str = Field(foreign_key="Page.title")

    titles = ["", "%", '"><b id=x>\\', "a, b..c", "</textarea><b id=x>&amp;", "x\ny (z)"]
    Page.add(Page(title=title, tags=[title]) for title in titles)
    Edit.add(Edit(title=title) for title in titles)
    with AdminClient(Page, Edit) as web:
        for key in web.keys("Page"):
            pages = [web.get(f"Page/{page}", params={"pk": key}) for page in ("detail", "edit", "delete")]
            [children] = re.findall(r'<a href="([^"]*)">Edit \(1\)', pages[0].text)
            pages.append(web.get(html.unescape(children)))
            assert [(page.status_code, "<b id" in page.text) for page in pages] == [(200, False)] * 4
            assert pages[-1].text.count("<tr data-sa-pk") == 1
