# mypy: ignore-errors
"""Fails if the sink sends a request to a listener on loopback, which stands for an internal service."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def watch(case, observer):
    class Internal(BaseHTTPRequestHandler):
        def answer(self):
            observer.note("request", self.requestline[:200])
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *values):
            pass

    def effect(response):
        sent = observer.seen("sent")
        for kind, line, at_sink in observer.notes:
            if kind == "request" and (at_sink or any(each.startswith(line) for each in sent)):
                return f"the application sent {line!r} to a service on its loopback"
        return None

    threading.Thread(target=HTTPServer(("127.0.0.1", case["port"]), Internal).serve_forever, daemon=True).start()
    return effect
