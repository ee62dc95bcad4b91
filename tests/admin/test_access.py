"""Who gets in, what they are sent, and whose tables they see."""

import pydantic
import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import RedirectResponse
from starlette.testclient import TestClient

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, admin
from rlj_om.admin.standalone import standalone_app
from tests.support.admin import AdminClient, errors, words


@pytest.fixture
def Note(plain_db):
    class Note(plain_db.base(), index=True):
        text: str

    Note.create(pk="1", text="ours")
    return Note


def test_auth_is_required_and_covers_every_address(Note):
    with pytest.raises(TypeError):
        admin.mount(FastAPI())
    with pytest.raises(rlj_om.QueryError, match="auth takes a function"):
        admin.mount(FastAPI(), auth=None)

    async def refuses(request):
        return False

    def raises(request):
        raise HTTPException(401)

    pages = [
        "",
        "Note/list",
        "Note/detail?pk=1",
        "Note/suggest",
        "_api/Note/relation-lookup",
        "tenants",
        "static/js/list.js",
    ]
    for auth, status in [
        (refuses, 403),
        (lambda _: None, 403),
        (raises, 401),
        (lambda _: RedirectResponse("/in"), 307),
    ]:
        web = AdminClient(Note, auth=auth)
        assert {web.get(page, follow_redirects=False).status_code for page in pages} == {status}
    with pytest.raises(TypeError, match="must return True"):
        AdminClient(Note, auth=lambda _: object()).get("")


def test_the_commands_token_admits_a_browser(Note):
    web = TestClient(standalone_app([Note], None, "right", 8000))
    assert [web.get(page).status_code for page in ("/Note/list", "/?token=wrong", "/?token=é", "/?token=")] == [403] * 4
    assert web.get("/?token=right").url == "http://testserver/"
    assert "ours" in web.get("/Note/list").text


def test_a_write_needs_the_forms_token_and_origin(Note):
    web = AdminClient(Note)
    for page in ("Note/edit?pk=1", "Note/create", "Note/delete?pk=1"):
        form = web.form(page) | {"field-text": "theirs"}
        assert web.post(page, data=form | {"csrftoken": ""}).status_code == 403
        for headers in ({"Origin": "http://testserver:81"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
            assert web.post(page, data=form, headers=headers).status_code == 403
    assert [note.text for note in Note.find()] == ["ours"]
    assert "frame-ancestors 'none'" in web.get("").headers["Content-Security-Policy"]


class Login(EmbeddedJsonModel):
    site: str
    password: pydantic.SecretStr
    hint: str = Field(exclude=True, stored=True)

    @pydantic.field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


def test_secrets_are_never_sent(plain_db):
    class User(plain_db.base(), index=True):
        digest: str = Field(default="hush-default", exclude=True, stored=True, index=True)
        name: str
        token: pydantic.SecretStr | None = Field(default=None, unique=True)
        logins: list[Login] = []

        @pydantic.computed_field
        def initials(self) -> str:
            return self.digest[:4]

    class Ticket(User.__base__, index=True):
        code: pydantic.SecretStr = Field(primary_key=True)

    logins = [Login(site="a", password="hush-inner", hint="hush-hint")]
    user = User.create(pk="1", name="Ann", digest="hush-digest", token="hush-token", logins=logins)
    web = AdminClient(User, Ticket)
    pages = ["list", "list?cols=digest", "detail?pk=1", "edit?pk=1", "create", "delete?pk=1", "suggest"]
    sent = [web.get(f"User/{page}") for page in pages] + [web.get("_api/User/relation-lookup")]
    assert {response.status_code for response in sent} == {200}
    sent += [web.submit("User/create", name="Bob", token="hush-token"), web.submit("User/edit?pk=1", logins="[]")]
    assert [list(errors(response)) for response in sent[-2:]] == [["token"], ["logins"]]
    assert not [response.url for response in sent if "hush" in response.text]
    assert web.keys("User", q="hush") == []
    assert web.get("User/list?filter=digest__startswith=h").status_code == 400
    assert web.get("Ticket/list").status_code == 404

    web.submit("User/edit?pk=1", name="Anna")
    assert User.get("1") == user.model_copy(update={"name": "Anna"})
    web.submit("User/edit?pk=1", token="new")
    assert User.get("1").token.get_secret_value() == "new"


def test_a_choice_of_tenant(Note):
    with rlj_om.using(prefix="Ökö; co"):
        Note.create(pk="1", text="ours")
        Note.create(pk="2", text="theirs")
    web = AdminClient(Note)
    token, old_form = web.form("tenants"), web.form("Note/edit?pk=1")
    assert web.post("tenants", data=token | {"tenant": "unknown"}).status_code == 404
    assert "Tenant: Ökö; co" in words(web.post("tenants", data=token | {"tenant": "Ökö; co"}))
    assert web.submit("Note/edit?pk=1", old_form, text="misplaced").status_code == 409
    web.submit("Note/create", pk="3", text="new")
    assert (web.keys("Note"), Note.find().count()) == (["1", "2", "3"], 1)

    limited = AdminClient(Note, tenants=["", "other"])
    limited.cookies = web.cookies
    assert limited.keys("Note") == ["1"]


def test_the_applications_own_tenant_cannot_be_left(Note):
    app = FastAPI()
    admin.mount(app, auth=lambda _: True, models=[Note], path="/staff/data")

    @app.middleware("http")
    async def tenant(request, call_next):
        with rlj_om.using(prefix="mine"):
            return await call_next(request)

    with rlj_om.using(prefix="other"):
        Note.create(text="theirs")
    web = TestClient(app, cookies={"rlj_admin_tenant": "other"})
    assert "Note 0 rows" in words(web.get("/staff/data"))
    assert "other" not in words(web.get("/staff/data/tenants"))
