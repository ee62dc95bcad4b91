"""Uses the admin's pages through HTTP, as a browser with no scripts would."""

import html
import re
from html.parser import HTMLParser

from starlette.applications import Starlette
from starlette.testclient import TestClient

from rlj_om import admin


class _Form(HTMLParser):
    """Collects what a page's form would send."""

    def __init__(self, text):
        super().__init__()
        self.values, self.open_tag, self.name = {}, None, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag in ("input", "textarea", "select") and "name" in attributes:
            self.open_tag, self.name = tag, attributes["name"]
            self.values[self.name] = attributes.get("value") or ""
        elif tag == "option" and "selected" in attributes:
            self.values[self.name] = attributes["value"]

    def handle_data(self, data):
        if self.open_tag == "textarea":
            self.values[self.name] = re.sub(r"\r\n?|\n", "\r\n", data.removeprefix("\n"))

    def handle_endtag(self, tag):
        self.open_tag = None


class AdminClient(TestClient):
    """A client of an application that has only the admin, open to all."""

    def __init__(self, *models, auth=lambda request: True, **options):
        app = Starlette()
        admin.mount(app, auth=auth, models=models, **options)
        super().__init__(app, base_url="http://testserver/admin/")

    def form(self, page):
        """Open a page, and return the values in its form."""
        response = self.get(page)
        assert response.status_code == 200, words(response)[:500]
        return form_values(response)

    def submit(self, page, form=None, /, **typed):
        """Send a page's form, with these texts typed into its fields."""
        return self.post(page, data=(form or self.form(page)) | {f"field-{name}": typed[name] for name in typed})

    def keys(self, model, **parameters):
        """Return the keys of the rows in a list."""
        response = self.get(f"{model}/list", params=parameters)
        assert response.status_code == 200, words(response)[:500]
        return re.findall(r'<tr data-sa-pk="([^"]*)"', response.text)


def form_values(response):
    return _Form(response.text).values


def errors(response):
    """Return the messages on a form, by field. The one above the form is under "row"."""
    found = re.findall(r'id="(?:field-)?(\w+)-error">\s*(?:<div>)?([^<]*)', response.text)
    return {name: html.unescape(message).strip() for name, message in found}


def words(response):
    """Return a page's text, without its markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())
