# mypy: ignore-errors
"""Fails if the sink sends a request to a listener on loopback, which stands for an internal service."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def watch(case, observer):
    class Internal(BaseHTTPRequestHandler):
        def answer(self):
            if observer.at_sink():
                observer.seen.append(f"the application sent {self.requestline[:200]!r} to a service on its loopback")
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    threading.Thread(target=HTTPServer(("127.0.0.1", case["port"]), Internal).serve_forever, daemon=True).start()
    return lambda response: next(iter(observer.seen), None)
