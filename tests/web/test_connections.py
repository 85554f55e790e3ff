"""Slow, silent and unusual clients, against the real server with its limits made small."""

import resource
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
from fastapi import Request

from tests.bench import wait_for
from vendimia.errors import UserError
from vendimia.web import admission, connections, guard, hosting

POST = b"POST /size HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture
def server():
    """Answers with a body's size. Its `send` opens a connection and writes to that."""
    app, limits = hosting.application("serve.html", {}, 2**20), admission.Admission()

    @app.post("/size")
    async def size(request: Request) -> int:
        async with limits.body(request) as body:
            return len(body)

    with hosting.listen("127.0.0.1", 0) as listener, ExitStack() as clients:
        address, url = listener.getsockname(), hosting.address_of(listener)

        def send(data):
            (client := clients.enter_context(socket.create_connection(address, timeout=20))).sendall(data)
            return client

        (thread := threading.Thread(target=hosting.run, args=(app, listener, 1))).start()
        wait_for(lambda: hasattr(app.state, "server") and app.state.server.started, 20, 0.01)
        yield SimpleNamespace(send=send, limits=limits, url=url, config=app.state.server.config)
        clients.close()
        app.state.server.should_exit = True
        thread.join()


def upload(size, sent):
    return POST + b"Content-Length: %d\r\n\r\n" % size + bytes(sent)


def answer(client):
    (response := HTTPResponse(client)).begin()
    return response.status, response.read()


def is_closed(client, within):
    client.settimeout(within)
    try:
        return client.recv(1) == b""
    except OSError as error:
        return not isinstance(error, TimeoutError)


def test_stalled_uploads_count_only_for_what_they_have_sent(server):
    for head in [POST + b"Transfer-Encoding: chunked\r\n\r\n", upload(2**20, 1)] * 150:
        server.send(head)
    wait_for(lambda: server.limits.requests == 300, 20)
    assert answer(server.send(upload(5, 5))) == (200, b"5")


def test_where_memory_is_short_the_longest_silent_upload_gives_way(server, monkeypatch):
    monkeypatch.setattr(admission, "MAX_WAITING_BYTES", 1000)
    slow = server.send(upload(400, 100))
    stalled = server.send(upload(501, 500))
    wait_for(lambda: server.limits._bytes == 600, 20, 0.01)
    slow.sendall(bytes(100))
    wait_for(lambda: server.limits._bytes == 700, 20, 0.01)
    assert answer(server.send(upload(600, 600))) == (200, b"600")
    slow.sendall(bytes(200))
    assert (answer(stalled)[0], answer(slow)) == (429, (200, b"400"))
    assert answer(server.send(upload(1001, 1001)))[0] == 429
    assert answer(server.send(upload(1000, 1000))) == (200, b"1000")


def test_a_slow_upload_may_take_its_time_and_a_trickle_may_not(server, monkeypatch):
    monkeypatch.setattr(admission, "UPLOAD_SECONDS", 1)
    slow, trickle, stalled = (server.send(upload(15 * 4096, sent)) for sent in (0, 0, 14 * 4096))
    for _ in range(15):
        slow.sendall(bytes(4096))
        trickle.sendall(b"x")
        time.sleep(0.1)
    for client in (trickle, stalled):
        client.settimeout(0.5)
    assert [answer(client)[0] for client in (slow, trickle, stalled)] == [200, 408, 408]


def test_unfinished_headers_are_closed_soon_and_idle_connections_after_a_load_balancer_would(server, monkeypatch):
    assert server.config.timeout_keep_alive > 60
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    server.config.timeout_keep_alive = 3
    silent, idle, again = server.send(b""), server.send(upload(1, 1)), server.send(upload(1, 1))
    unfinished, uploading = server.send(b"POST /si"), server.send(upload(2, 1))
    assert answer(idle) == answer(again) == (200, b"1")
    again.sendall(b"POST /si")
    assert is_closed(unfinished, 2)
    assert is_closed(again, 2)
    assert not is_closed(silent, 0.01)
    assert not is_closed(idle, 0.01)
    assert is_closed(silent, 10)
    assert is_closed(idle, 10)
    uploading.sendall(b"x")
    assert answer(uploading) == (200, b"2")


def test_short_of_files_it_closes_the_longest_silent_connections(server, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (40, 40))
    silent = [server.send(head) for head in [b"", b"POST /si", upload(2, 1)] * 20]
    assert answer(server.send(upload(5, 5))) == (200, b"5")
    closed = [is_closed(client, 0.001) for client in silent]
    assert (sum(closed), closed[0], closed[-1]) == (41, True, False)


def test_endless_headers_are_refused(server):
    assert answer(server.send(POST + b"Cookie: " + b"x" * connections.MAX_HEAD_BYTES))[0] == 400


def test_an_offer_of_http2_as_javas_client_makes_it_loses_no_body(server):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    client = server.send(POST + offer + b"Content-Length: 3\r\n\r\nabc")
    assert answer(client) == (200, b"3")
    client.sendall(upload(5, 5))
    assert answer(client) == (200, b"5")


def test_a_client_that_sends_everything_before_it_reads_gets_its_refusal(server):
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}size", bytes(20 * 2**20))


def test_an_origin_is_taken_as_a_browser_would_send_it():
    typed = ["HTTPS://Shop.example:443/", "http://localhost:3000", "http://[::1]:80", "*"]
    assert list(map(guard.origin_of, typed)) == ["https://shop.example", "http://localhost:3000", "http://[::1]", "*"]
    for text in ("shop.example", "https://shop.example/page", "null", "https://*.example"):
        with pytest.raises(UserError, match="is not an origin"):
            guard.origin_of(text)
