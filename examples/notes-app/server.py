"""The HTTP interface of the notes service."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import files
import store


class NotesHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path == "/search":
            self.send_json(store.search_public(query.get("q", "")))
        elif url.path == "/recent":
            self.send_json(store.recent_public(query.get("sort", "id"), query.get("limit", "10")))
        elif url.path == "/attachment":
            self.send_attachment(query.get("name", ""))
        elif url.path == "/attachment/words":
            self.send_json({"words": files.count_words(query.get("name", ""))})
        elif url.path == "/notes":
            if user := self.signed_in_user():
                self.send_json(store.notes_of(user))
        else:
            self.send_error(404)

    def do_POST(self):
        user = self.signed_in_user()
        if not user:
            return
        length = int(self.headers.get("Content-Length", "0"))
        form = dict(parse_qsl(self.rfile.read(length).decode()))
        if self.path == "/notes":
            self.send_json({"id": store.add_note(user, form.get("text", ""), form.get("public") == "yes")})
        elif self.path == "/notes/delete":
            self.send_json({"deleted": store.delete_note(form.get("id", ""))})
        else:
            self.send_error(404)

    def signed_in_user(self):
        """The caller's name. Answers 401 if there is none."""
        user = store.user_for(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if not user:
            self.send_error(401)
        return user

    def send_attachment(self, name):
        try:
            content = files.read_attachment(name)
        except OSError:
            self.send_error(404)
        else:
            self.send_body(content, "application/octet-stream")

    def send_json(self, value):
        self.send_body(json.dumps(value).encode(), "application/json")

    def send_body(self, body, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    print("A token for the user 'guest':", store.issue_token("guest"))
    HTTPServer(("127.0.0.1", 8000), NotesHandler).serve_forever()
