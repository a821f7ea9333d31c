import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from corepair.agents.client import ServiceClient, ServiceResponseError, ServiceUnreachableError
from corepair.placement.errors import InputError

RESPONSES = {
    "/problem": (409, b'{"code": "conflict", "detail": "why"}'),
    "/proxy": (502, b"<html>"),
    "/moved": (307, b""),
    "/page": (200, b"<html>"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/silent":
            self.rfile.read()
            return
        status, body = RESPONSES.get(
            self.path, (200, f'"{self.headers["Authorization"]}"'.encode())
        )
        self.send_response(status)
        self.send_header("Location", "/token")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def client():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield ServiceClient(f"http://127.0.0.1:{server.server_port}/", "secret")
        server.shutdown()


def test_netrc_file_does_not_replace_the_token(client, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert client.request_json("GET", "/token") == "Bearer secret"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/problem", (409, "conflict", "why")),
        ("/proxy", (502, "", "HTTP 502")),
        ("/moved", (307, "", "HTTP 307")),
    ],
)
def test_errors_and_redirects_raise_response_error(client, path, expected):
    with pytest.raises(ServiceResponseError) as raised:
        client.request_json("GET", path)
    assert (raised.value.status, raised.value.code, str(raised.value)) == expected


@pytest.mark.parametrize(
    ("path", "timeout", "cause"), [("/page", 60, "JSON"), ("/silent", 0.1, "timed out")]
)
def test_timeout_or_invalid_json_raises_unreachable_error(client, path, timeout, cause):
    with pytest.raises(ServiceUnreachableError, match=cause):
        client.request_json("GET", path, timeout=timeout)


@pytest.mark.parametrize(
    ("url", "token"), [("corepair:8000", "t"), ("http://[", "t"), ("http://h", "a\nb")]
)
def test_malformed_url_or_token_raises_input_error(url, token):
    with pytest.raises(InputError):
        ServiceClient(url, token)
