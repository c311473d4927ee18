"""A stand-in for the Hugging Face hub on loopback, with the faults that real networks have."""

import hashlib
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 5  # entries in a page of a listing


def is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def blob_name(path, data):
    return (hashlib.sha256(data) if is_large(path) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


def entry(path, data):
    listed = {"type": "file", "path": path, "size": len(data), "oid": blob_name("", data)}
    if is_large(path):
        listed["lfs"] = {"oid": blob_name(path, data), "size": len(data), "pointerSize": 134}
    return listed


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, only=None):
        """Announces all of `body`. With `only`, sends that many bytes and hangs up."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = only is not None
        if self.command != "HEAD":
            self.wfile.write(body[:only])

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append((self.path, self.headers))
        words = unquote(url.path).split("/")[1:]
        is_api = words[0] == "api"
        if hub.answer:
            self.reply(*hub.answer)
        elif "/".join(words[2:4] if is_api else words[:2]) != hub.repo:
            self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        elif not is_api:
            self.send_file("/".join(words[4:]))
        elif words[4] == "revision":
            self.reply(200, json.dumps({"id": hub.repo, "sha": hub.commit}).encode())
        else:
            self.send_listing(url.path, int(parse_qs(url.query).get("cursor", [0])[0]))

    def do_HEAD(self):
        self.do_GET()

    def send_listing(self, path, first):
        hub, end = self.server, first + PAGE
        link = {"Link": f'<{hub.url}{path}?recursive=true&cursor={end}>; rel="next"'} if end < len(hub.entries) else {}
        self.reply(200, json.dumps(hub.entries[first:end]).encode(), link)

    def send_file(self, path):
        hub = self.server
        if hub.storage:
            return self.reply(302, b"Found", {"Location": hub.storage.url + self.path})
        data = hub.files[path]
        fault = hub.faults[path].pop(0) if hub.faults[path] else {}
        if "answer" in fault:
            return self.reply(*fault["answer"])
        headers = {"ETag": f'"{blob_name(path, data)}"', "X-Repo-Commit": hub.commit}
        if fault.get("corrupt"):
            data = data[:-1] + bytes([data[-1] ^ 1])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.command == "GET":
            hub.downloads.append((path, start))
        start = fault.get("start", start)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206 if start else 200, data[start:], headers, fault.get("only"))
        if fault.get("stall"):
            hub.stalled.set()
            hub.released.wait(30)


class Hub(ThreadingHTTPServer):
    """Holds one repository. Each request for a file takes the next of `faults[path]`, a dictionary of:

    answer   (status, body, headers) to send instead      only    bytes to send before hanging up
    start    where to start, whatever the range asks      stall   say nothing more until `released` is set
    corrupt  change the last byte
    """

    repo = "org/model"

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.answer = None  # given to every request
        self.storage = None  # another Hub, to which requests for files are redirected
        self.faults = defaultdict(list)
        self.requests, self.downloads = [], []
        self.stalled, self.released = threading.Event(), threading.Event()
        self.publish({})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files):
        self.files = files
        self.entries = [{"type": "directory", "path": "docs", "size": 0, "oid": "0" * 40}]
        self.entries += [entry(path, data) for path, data in files.items()]
        self.commit = hashlib.sha1(json.dumps(self.entries).encode()).hexdigest()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
