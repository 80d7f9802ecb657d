"""A hub on a local port, for the real client. It serves one folder as org/tiny."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        files = {str(x.relative_to(hub.folder)): x for x in hub.folder.rglob("*") if x.is_file()}
        if hub.statuses:
            self._send(hub.statuses.pop(0), b"{}", {"retry-after": "0"})
        elif re.fullmatch(r"/api/models/org/tiny(/revision/.+)?", path):
            hub.calls.append("list")
            names = [{"rfilename": name} for name in files]
            self._send_json({"id": "org/tiny", "sha": hub.commit, "siblings": names})
        elif path.startswith("/api/models/org/tiny/tree/"):
            self._send_json([_entry(name, file.read_bytes()) for name, file in files.items()])
        elif found := re.fullmatch(r"/org/tiny/resolve/[^/]+/(.+)", path):
            self._send_file(hub, found[1], files.get(found[1]))
        else:
            self._send(401, b"{}", {"x-error-code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _send_file(self, hub, name, file):
        headers = {"x-repo-commit": hub.commit}
        if file is None:
            self._send(404, b"", headers | {"x-error-code": "EntryNotFound"})
            return
        if self.command == "GET":
            hub.calls.append(name)
        data = file.read_bytes()
        self._send(200, data, headers | {"etag": f'"{_entry(name, data)["oid"]}"'})

    def _send_json(self, value):
        self._send(200, json.dumps(value).encode(), {"content-type": "application/json"})

    def _send(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"content-length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


def _entry(name, data):
    return {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


@contextlib.contextmanager
def local_hub(folder, tmp_path, monkeypatch):
    """`calls` are its listings and downloads. It answers with each of `statuses` first."""
    hub = SimpleNamespace(calls=[], statuses=[], folder=folder, commit=COMMIT)
    hub.cache = tmp_path / "hub"
    hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub, url = hub, f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        server.shutdown()
