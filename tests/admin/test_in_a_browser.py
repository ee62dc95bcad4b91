"""`rlj admin` in a real Chromium, on the shop and on an imported database."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import pytest

import rlj_om
from models import Client, Order
from models.sales import Line, Payment, Product
from tests.support import chinook
from tests.support.terminal import Terminal

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    assert program, "These tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@contextmanager
def admin_page(browser, url, module, folder):
    """Run `rlj admin` and open its link. Its pages must raise no error, and load nothing from another host."""
    command = [sys.executable, "-m", "rlj_om.cli", "--url", url, "--models", module, "admin"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = server.stdout.readline().strip()
            origin = link.partition("?")[0]
            assert origin.startswith("http://127.0.0.1:")
            with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
                page, requested, problems = context.new_page(), [], []
                assert page.goto(origin).status == 403
                page.on("request", lambda request: requested.append(request.url))
                page.on("pageerror", lambda error: problems.append(str(error)))
                page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
                page.goto(link)
                yield page
                assert ([address for address in requested if not address.startswith(origin)], problems) == ([], [])
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def screenshot(page, name):
    if folder := os.environ.get("RLJ_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", animations="disabled")


def open_list(page, model):
    page.locator("#sidebar-menu").get_by_role("link", name=model, exact=True).click()
    page.wait_for_load_state()


def cells(page, column):
    return page.locator(f'td[data-column="{column}"]')


def fill_shop():
    Client.add(Client(name=name) for name in ("Vasya", "Маша", MARKUP))
    Product.add([Product(sku="dress", price=50, stock=3), Product(sku="shoes", price=Decimal("49.90"), stock=8)])
    goods = {
        "Car": "100.00",
        "Dress": "50.00",
        "Туфельки": "49.90",
        "Umbrella": "12.50",
        "Gum": "0.10",
        "Lamp": "31.00",
    }
    for number, (name, total) in enumerate([*goods.items()] * 5):
        Order.create(clientid=1 + number % 2, name=name, total=total)
    Line.add(Line(orderid=1, sku=sku, quantity=1, price=50) for sku in ("dress", "shoes"))
    Payment.create(request="r1", orderid=2, amount=2)
    with rlj_om.using(prefix="acme"):
        Client.create(name="Road Runner")


def test_the_shop(browser, expect, rlj_db):
    fill_shop()
    with admin_page(browser, rlj_db, "models.shop", ROOT) as page:
        open_list(page, "Client")
        expect(cells(page, "name")).to_have_text(["Vasya", "Маша", MARKUP])
        page.get_by_role("searchbox").fill("onerror")
        page.keyboard.press("Enter")
        expect(cells(page, "name")).to_have_text([MARKUP])
        assert (page.locator("td img").count(), page.title()) == (0, "Client")

        open_list(page, "Order")
        screenshot(page, "orders")
        page.get_by_role("link", name="New Order").click()
        page.get_by_label("clientid").press_sequentially("маш")
        expect(page.locator("datalist option")).to_have_text(["Client 2: Маша"])
        for name, text in {"clientid": "9", "name": "Hat", "total": "19.90"}.items():
            page.get_by_label(name, exact=True).fill(text)
        page.get_by_role("button", name="Save and continue").click()
        expect(page.locator("#field-clientid-error")).to_contain_text("names no row")
        screenshot(page, "error")
        page.get_by_label("clientid").fill("2")
        page.get_by_role("button", name="Save and continue").click()
        expect(page.get_by_role("alert")).to_contain_text("was added")

        Order.find(Order.name == "Hat").update(total=25)
        page.get_by_label("name", exact=True).fill("Cap")
        page.get_by_role("button", name="Save and continue").click()
        expect(page.locator("#row-error")).to_contain_text("Conflict")
        screenshot(page, "conflict")
        assert Order.find(Order.name == "Hat").one().total == 25

        open_list(page, "Order")
        for row in (0, 2):
            page.get_by_label("Select row").nth(row).check()
        page.get_by_role("button", name="With selected").click()
        page.locator('a[data-sa-name="delete"]:not([data-sa-is-row-action])').click()
        expect(page.locator("#consequences")).to_have_text("2 rows of Line will be deleted too, by orderid.")
        screenshot(page, "delete")
        page.get_by_role("button", name="Delete").click()
        expect(page.get_by_role("alert").first).to_contain_text("Deleted 2 rows of Order.")
        assert (Order.get_many([1, 3]), Line.find().count()) == ([None, None], 0)

        page.get_by_role("link", name="Change").click()
        page.get_by_role("button", name="acme").click()
        expect(page.locator("#tenant")).to_contain_text("acme")
        screenshot(page, "tables")
        open_list(page, "Client")
        expect(cells(page, "name")).to_have_text(["Road Runner"])


def test_an_imported_database(browser, expect, search_db, tmp_path):
    search_db.base()
    file = tmp_path / "music.py"
    Terminal("none")("import", str(chinook.file()), "--write-models", str(file), "--prefix", search_db.prefix)

    def in_sqlite(statement):
        return [str(value) for (value,) in chinook.sqlite().execute(statement)]

    with admin_page(browser, search_db.url, "music", tmp_path) as page:
        for model in page.locator("#tables strong").all_inner_texts():
            open_list(page, model)
            [count] = in_sqlite(f"select count(*) from {model}")
            expect(page.locator(".card-footer")).to_contain_text(f"of {count} entries")

        open_list(page, "Track")
        screenshot(page, "list")
        page.get_by_role("link", name="Milliseconds").click()
        expect(page.locator("#scan-notice")).to_contain_text("no index for sorting by")
        shortest = in_sqlite("select TrackId from Track order by Milliseconds, TrackId limit 25")
        expect(page.locator("tbody td:nth-child(3)")).to_have_text(shortest)

        page.get_by_role("button", name="Filter").click()
        if not page.get_by_label("Field", exact=True).count():
            page.get_by_role("button", name="Add filter").click()
        page.get_by_label("Field", exact=True).select_option(label="Name")
        page.get_by_label("Filter", exact=True).select_option(label="starts with")
        [start] = in_sqlite("select substr(Name, 1, 9) from Track where TrackId = 1")
        page.get_by_role("textbox", name="Value", exact=True).fill(start)
        screenshot(page, "filter")
        page.get_by_role("button", name="Apply filters").click()
        matches = in_sqlite(f"select TrackId from Track where Name glob '{start}*' order by Milliseconds, 1 limit 25")
        expect(page.locator("tbody td:nth-child(3)")).to_have_text(matches)

        open_list(page, "Album")
        page.get_by_role("link", name="View").first.click()
        expect(page.locator("#parents")).to_contain_text("Artist")
        screenshot(page, "row")
        page.locator("#children a").click()
        tracks = in_sqlite("select TrackId from Track where AlbumId = 1 order by 1 limit 25")
        expect(page.locator("tbody td:nth-child(3)")).to_have_text(tracks)
        page.get_by_role("link", name="Edit").first.click()
        page.get_by_label("composer").fill("Someone else")
        page.get_by_role("button", name="Save and continue").click()
        expect(page.get_by_role("alert")).to_contain_text("was changed")
        expect(page.get_by_label("composer")).to_have_value("Someone else")
