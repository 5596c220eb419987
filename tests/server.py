"""A web server on loopback that stands in for the places that files are downloaded from."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(pages, break_off=False):
    """Yield a server for {path: bytes}, with its `url` and the list of paths `fetched`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            named = re.search("/resolve/([0-9a-f]{40})/", path)
            body = pages.get(path.replace(named[1], "main") if named else path)
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("X-Repo-Commit", named[1] if named else server.commit)
            self.end_headers()
            return body or b""

        def do_GET(self):
            server.fetched.append(self.path)
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2] if break_off else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.fetched = f"http://127.0.0.1:{server.server_port}", []
        server.commit = "0" * 40  # of the main branch; all commits have the same files
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
