"""Who may connect, how many at once, and how slowly."""

import contextlib
import gc
import re
import socket
import time
import weakref
from resource import RLIM_INFINITY

import pytest

from lockstep.server import connections, memory
from support.serving import PATIENCE, eventually, serve

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
QUESTION = ("POST", "/v1/completions", {"prompt": "a", "max_tokens": 2})
PAGE = "http://page.example"


def connect(server, data=b""):
    sock = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), PATIENCE)
    sock.sendall(data)
    return sock


def all_of(sock):
    """Up to where the server closes the connection."""
    data = b""
    with sock, contextlib.suppress(ConnectionResetError):
        while chunk := sock.recv(1 << 16):
            data += chunk
    return data


@pytest.fixture
def impatient(server, monkeypatch):
    monkeypatch.setattr(memory, "CLIENT_TIMEOUT_SECONDS", 0.3)
    return server


@pytest.mark.parametrize(
    ("data", "statuses"),
    [
        (b"", []),
        (b"\r\n", []),
        (b"GET /health HTTP/1.1\r\nHo", [b"408"]),
        (b"POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n{", [b"408"]),
    ],
)
def test_a_request_that_stops_short_loses_its_connection(impatient, data, statuses):
    assert all_of(connect(impatient, data)).split()[1:2] == statuses


def test_a_head_that_trickles_in_is_given_no_more_time(impatient):
    def is_cut_off():
        try:
            sock.sendall(b"a")
        except ConnectionError:
            return True

    with connect(impatient, b"GET /health HTTP/1.1\r\nX-Slow: ") as sock:
        eventually(is_cut_off)


def test_an_answer_may_take_longer_than_a_request_may(impatient):
    impatient.puppet.allow(0)
    sock = impatient.open(*QUESTION)
    time.sleep(0.5)
    impatient.puppet.allow(None)
    assert all_of(sock).startswith(b"HTTP/1.1 200")


def post(*headers, body=b'{"prompt": "a"}'):
    length = b"Content-Length: %d" % len(body)
    return b"\r\n".join([b"POST /tokenize HTTP/1.1", length, *headers, b"", body])


@pytest.mark.parametrize("route", [b"POST /v1/completions", b"POST /generate", b"PUT /tokenize"])
def test_a_length_of_thousands_of_digits_is_a_bad_request(server, route):
    head = b"%b HTTP/1.1\r\nConnection: close\r\nContent-Length: %b2\r\n\r\n"
    data = all_of(connect(server, head % (route, b"0" * 5000) + b"{}"))
    assert (data[:12], b"Content-Length has 5001 digits" in data) == (b"HTTP/1.1 400", True)


# Java's HttpClient and `curl --http2` send these to every http:// URL.
H2C = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk"


@pytest.mark.parametrize("headers", [(), H2C])
def test_pipelined_requests_are_answered_whatever_protocol_they_offer(server, headers):
    data = all_of(connect(server, post(*headers) * 2 + post(b"Connection: close")))
    assert re.findall(rb"HTTP/1.1 (\d+)", data) == [b"200"] * 3


def test_an_offer_of_another_protocol_may_come_with_a_close(server):
    data = all_of(connect(server, post(b"Connection: close, Upgrade", b"Upgrade: h2c")))
    assert data.startswith(b"HTTP/1.1 200")


def test_an_offer_may_arrive_in_pieces_and_a_body_that_looks_like_one_is_left_alone(server):
    head = [b"POST /tokenize HTTP/1.1", b"Connection: close", b"Transfer-Encoding: chunked", *H2C]
    chunks = [b'{"prompt": "', b"Upgrade: h2c", b'"}', b""]
    data = b"\r\n".join([*head, b"", *(b"%x\r\n%b" % (len(x), x) for x in chunks), b""])
    sock = connect(server)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in data:
        sock.sendall(bytes([byte]))
        time.sleep(0.001)
    expected = server.request("POST", "/tokenize", {"prompt": "Upgrade: h2c"})
    assert (expected.status_code, all_of(sock).endswith(expected.content)) == (200, True)


def test_a_connection_is_closed_once_it_has_been_idle_for_long(server, monkeypatch):
    monkeypatch.setattr(connections, "KEEP_ALIVE_SECONDS", 0.3)
    assert re.findall(rb"HTTP/1.1 (\d+)", all_of(connect(server, HEALTH))) == [b"200"]


def test_what_is_not_http_is_refused_at_once(server):
    assert all_of(connect(server, b"\x16\x03\x01")).startswith(b"HTTP/1.1 400")  # TLS


@pytest.mark.parametrize("headers", [(), H2C])
def test_a_body_may_wait_for_leave_to_continue(server, headers):
    head, gap, body = post(b"Expect: 100-continue", *headers).partition(b"\r\n\r\n")
    with connect(server, head + gap) as sock:
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(body)
        assert sock.recv(12) == b"HTTP/1.1 200"


def test_a_head_has_a_limit_of_size(server):
    start = b"GET /health HTTP/1.1\r\nConnection: close\r\nX-Long: "
    head = start.ljust(connections.MAX_HEAD_BYTES, b"a")
    assert all_of(connect(server, head[:-4] + b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    for too_long in (head + b"a", head[:-3] + b"\r\n\r\n"):
        assert all_of(connect(server, too_long)).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(
    "start",
    [
        b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n",
        b'POST /generate HTTP/1.1\r\nContent-Length: 15\r\n\r\n{"inputs": "a"}GET / HTTP/1.1\r\n',
    ],
    ids=["trailers", "behind a running request"],
)
def test_other_headers_have_a_limit_too(server, start):
    server.puppet.allow(0)
    with connect(server, start + b"X-Long: ") as sock:
        with contextlib.suppress(ConnectionError):
            sock.sendall(b"a" * 2 * connections.MAX_HEAD_BYTES)
        assert all_of(sock) == b""


def test_at_the_limit_idle_connections_make_room_and_busy_ones_do_not(tiny_model):
    with serve(tiny_model("llama"), max_connections=2) as server:
        server.puppet.allow(0)
        kept_alive = connect(server, HEALTH)
        assert kept_alive.recv(12) == b"HTTP/1.1 200"
        slow = connect(server, b"GET /hea")
        busy = []
        for idle in (kept_alive, slow):
            busy.append(server.open(*QUESTION))
            assert b"HTTP" not in all_of(idle)
            eventually(lambda: server.service.num_queued == len(busy))
        refusal = all_of(connect(server))
        assert (refusal[:12], b"--max-connections" in refusal) == (b"HTTP/1.1 503", True)
        server.puppet.allow(None)
        assert [all_of(sock)[:12] for sock in busy] == [b"HTTP/1.1 200"] * 2
        assert server.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("limits", "raised", "places"),
    [
        ((1024, 10**6), 8320, 8192),
        ((1024, 4096), 4096, 3968),
        ((10**5, 10**6), None, 8192),
        ((1024, RLIM_INFINITY), 8320, 8192),
        ((RLIM_INFINITY, RLIM_INFINITY), None, 8192),
    ],
)
def test_connections_never_take_the_last_descriptors(monkeypatch, limits, raised, places):
    calls = []
    monkeypatch.setattr("resource.getrlimit", lambda _: limits)
    monkeypatch.setattr("resource.setrlimit", lambda _, new: calls.append(new))
    assert connections.ConnectionPool(8192).limit == places
    assert calls == ([(raised, limits[1])] if raised else [])


def test_a_limit_that_cannot_be_raised_is_kept_to(monkeypatch):
    def refuse(*_):
        raise ValueError("not allowed to raise maximum limit")

    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 10**9))
    monkeypatch.setattr("resource.setrlimit", refuse)
    assert connections.ConnectionPool(8192).limit == 896


def test_an_idle_connection_keeps_no_answer_and_one_that_is_reset_is_forgotten(server):
    def is_freed(reference):
        gc.collect()
        return reference() is None

    with connect(server, b"POST /tokenize HTTP/1.1\r\nContent-Length: 15\r\n\r\n") as sock:
        all_open = server.listener.server_state.connections
        eventually(lambda: any(x.client == sock.getsockname() and x.cycle for x in [*all_open]))
        (connection,) = (weakref.ref(x) for x in [*all_open] if x.client == sock.getsockname())
        eventually(lambda: "exchange" in connection().scope)
        exchange = weakref.ref(connection().scope["exchange"])
        sock.sendall(b'{"prompt": "a"}')
        assert sock.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: is_freed(exchange))
    eventually(lambda: is_freed(connection))  # closing with the answer unread is a reset


def status_for(server, host, origin, **more):
    headers = {"Host": host, "Origin": origin, **more}
    return server.request("POST", "/tokenize", {"prompt": "a"}, headers=headers).status_code


@pytest.mark.parametrize(
    ("host", "origin", "site", "status"),
    [
        ("localhost:8000", "http://localhost:8000", None, 200),
        ("127.0.0.1:8000", "http://127.0.0.1:8000", "same-origin", 200),
        ("[::1]:8000", "http://[::1]:8000", None, 200),
        ("llm.example", None, None, 200),  # a program, through a proxy
        ("llm.example", "https://llm.example", "same-origin", 200),  # our page, through a proxy
        ("127.0.0.1:8000", "https://llm.example", "same-origin", 200),  # which sets its own Host
        ("llm.example", "https://app.example", "same-site", 200),  # a gateway that does the CORS
        ("192.0.2.7:8000", "http://192.0.2.7:8000", None, 200),
        (f"{socket.gethostname()}:8000", f"http://{socket.gethostname()}:8000", None, 200),
        ("localhost:8000", "http://192.0.2.7:8000", "cross-site", 403),
        ("localhost:8000", "vscode-webview://x", "cross-site", 200),
        ("page.example:8000", "http://page.example:8000", None, 403),  # its name points here
        ("localhost.example", "http://localhost.example", None, 403),
        ("page.example:8000", "null", None, 403),
        ("localhost:8000", PAGE, "cross-site", 403),
        ("localhost:8000", "http://localhost:3000", "same-site", 403),
    ],
)
def test_with_no_key_a_page_cannot_pass_for_the_servers_own(server, host, origin, site, status):
    assert status_for(server, host, origin, **{"Sec-Fetch-Site": site}) == status


def test_nor_can_it_through_a_containers_published_port(server, monkeypatch):
    """The request then arrives at the container's own address."""
    name = "uvicorn.protocols.http.httptools_impl.get_local_addr"
    monkeypatch.setattr(name, lambda _: ("172.17.0.2", 8000))
    hosts = ["localhost:8000", "page.example:8000"]
    assert [status_for(server, host, f"http://{host}") for host in hosts] == [200, 403]


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ({"cors_allow_origin": PAGE}, [200, 403]),
        ({"cors_allow_origin": "*"}, [200, 200]),
        ({"api_key": "k"}, [200, 200]),
    ],
)
def test_other_pages_may_if_they_are_allowed_or_have_the_key(tiny_model, options, statuses):
    with serve(tiny_model("llama"), **options) as server:
        origins, key = [PAGE, "http://other.example"], {"Authorization": "Bearer k"}
        assert [status_for(server, "localhost", x, **key) for x in origins] == statuses
