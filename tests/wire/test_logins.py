"""What a client asks of each new connection: checks of the server's certificate, and a token that is still valid."""

import asyncio
import subprocess

import pytest
import redis
from redis.auth.token import SimpleToken
from redis.credentials import StreamingCredentialProvider

import rlj_om
from rlj_om import Field, JsonModel, ServerError
from rlj_om.wire import tls, tokens
from tests.support import servers
from tests.support.servers import HOST


class Item(JsonModel):
    id: int = Field(primary_key=True)


def both_kinds_of_call():
    return [lambda: Item.get(1), lambda: asyncio.run(Item.aget(1))]


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server with TLS, and the settings of a client that trusts it."""
    path, port = str(tmp_path_factory.mktemp("tls") / "server.pem"), servers.free_port()
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", path + ".key"]
    about = ["-subj", "/CN=server", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run(["openssl", "req", "-x509", *key, *about, "-out", path], check=True, capture_output=True)
    files = ("--tls-cert-file", path, "--tls-key-file", path + ".key", "--tls-auth-clients", "no")
    with servers.start("redis8", "--tls-port", str(port), *files) as server:
        with rlj_om.using(server.url):
            Item(id=1).save()
        yield server, {"host": HOST, "port": port, "ssl": True, "ssl_ca_certs": path}


def test_a_certificate_that_fails_the_ocsp_check_is_refused_by_async_calls_too(secure):
    """The certificate names no responder."""
    server, settings = secure
    server.call("ACL", "SETUSER", "careful", "on", ">word", "~*", "+@all")
    server.call("CONFIG", "RESETSTAT")
    with rlj_om.connected(redis.Redis(**settings, username="careful", password="word", ssl_validate_ocsp=True)):
        for call in both_kinds_of_call():
            with pytest.raises(ServerError):
                call()
    assert "cmdstat_auth" not in server.call("INFO", "commandstats")


def test_async_calls_work_once_a_sync_connection_has_passed_the_check(secure):
    checks = []

    class Passing(redis.SSLConnection):
        def connect(self):
            checks.append(self.ssl_validate_ocsp)
            self.ssl_validate_ocsp = False  # there is no responder to ask
            super().connect()

    settings = {name: value for name, value in secure[1].items() if name != "ssl"}
    pool = redis.ConnectionPool(connection_class=Passing, **settings, ssl_validate_ocsp=True)
    with rlj_om.connected(redis.Redis(connection_pool=pool)):
        assert asyncio.run(Item.aget(1)).id == 1
    assert checks and all(checks)


def test_a_strict_client_does_not_borrow_the_connections_of_a_lax_one(secure):
    settings = secure[1]
    lax = {**settings, "ssl_ca_certs": None, "ssl_cert_reqs": "none", "ssl_check_hostname": False}
    with rlj_om.connected(redis.Redis(**lax)):
        assert Item.get(1).id == 1
        for strict in ({**settings, "ssl_ca_certs": None}, {**settings, "ssl_validate_ocsp": True}):
            with rlj_om.using(redis.Redis(**strict)), pytest.raises(ServerError):
                Item.get(1)


def test_a_tls_setting_that_a_connection_cannot_take_is_refused_by_name():
    tls.refuse_lost_settings({"ssl_ca_path": None, "ssl_ciphers": "HIGH"}, {"ssl_ciphers"})
    with pytest.raises(ServerError, match="ssl_ca_path"):
        tls.refuse_lost_settings({"ssl_ca_path": "trusted"}, {"ssl_ciphers"})


class Tokens(StreamingCredentialProvider):
    """Each token is a user of its own, so that the server can cut off those who still have the last one."""

    def __init__(self, server):
        self.server, self.number = server, 0
        self.issue()

    def issue(self):
        self.number += 1
        self.server.call("ACL", "SETUSER", f"user{self.number}", "on", ">word", "~*", "+@all")
        return SimpleToken("word", -1, 0, {"oid": f"user{self.number}"})

    def expire_previous(self):
        self.server.call("ACL", "DELUSER", f"user{self.number - 1}")

    def get_credentials(self):
        return f"user{self.number}", "word"

    async def get_credentials_async(self):
        return self.get_credentials()

    def on_next(self, callback):
        self.listener = callback

    def on_error(self, callback): ...

    def is_streaming(self):
        return True


@pytest.mark.parametrize("heard", [True, False])
def test_connections_take_a_renewed_token_before_the_old_one_expires(secure, heard, caplog, monkeypatch):
    server = secure[0]
    provider = Tokens(server)

    async def main():
        for _ in range(3):
            assert Item.get(1) == await Item.aget(1)
            token = provider.issue()
            if heard:
                provider.listener(token)
            else:
                monkeypatch.setattr(tokens, "_LONGEST_LOGIN", 0)
            provider.expire_previous()

    with rlj_om.connected(redis.Redis(HOST, server.port, credential_provider=provider)):
        asyncio.run(main())
    assert [record.message for record in caplog.records if record.name.startswith("rlj_om")] == []
