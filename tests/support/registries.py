"""A Python package index, an npm registry and a conda channel on loopback, holding packages that the test makes up."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from urllib.parse import unquote

from packaging.utils import canonicalize_name


class Registries:
    def __init__(self, url):
        self.url, self.index, self.npm = url, f"{url}/simple", f"{url}/npm/"
        self.pages, self.requested, self.status = {}, [], 200
        self.channel = f"{url}/conda-forge"
        for platform in ("noarch", "linux-64", "linux-aarch64"):
            self.pages[f"/conda-forge/{platform}/repodata.json"] = {"info": {"subdir": platform}, "packages": {}}

    def wheel(self, name, version, requires=(), files=None, tag="py3-none-any", uploaded="2020-01-01", sha256=None):
        stem = f"{name.replace('-', '_')}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = (files or {f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n"}) | {
            f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{stem}.dist-info/RECORD": "",
        }
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as wheel:
            for path, content in files.items():
                wheel.writestr(path, content)
        self._release(name, f"{stem}-{tag}.whl", buffer.getvalue(), uploaded, sha256)

    def installed_wheel(self, name):
        """A wheel of a package of this environment, without its compiled parts."""
        found = distribution(name)
        paths = [path for path in found.files if path.suffix in (".py", ".html", ".js") and ".." not in path.parts]
        self.wheel(name, found.version, found.requires or (), {str(path): path.read_binary() for path in paths})

    def sdist(self, name, version, files):
        content = _tar({f"{name}-{version}/{path}": text for path, text in files.items()})
        self._release(name, f"{name}-{version}.tar.gz", content, "2020-01-01")

    def _release(self, name, filename, content, uploaded, sha256=None):
        self.pages[f"/files/{filename}"] = content
        page = self.pages.setdefault(
            f"/simple/{canonicalize_name(name)}/", {"meta": {"api-version": "1.1"}, "name": name, "files": []}
        )
        hashes = {"sha256": sha256 or hashlib.sha256(content).hexdigest()}
        page["files"].append(
            {
                "filename": filename,
                "url": f"/files/{filename}",
                "hashes": hashes,
                "upload-time": f"{uploaded}T00:00:00Z",
            }
        )

    def module(self, name, version, source=None, **fields):
        manifest = {"name": name, "version": version, **fields}
        source = source or f"module.exports = {version!r};"
        content = _tar({"package/package.json": json.dumps(manifest), "package/index.js": source})
        self.pages[path := f"/npm/{name}/-/{name}-{version}.tgz"] = content
        dist = {
            "tarball": self.url + path,
            "integrity": f"sha512-{base64.b64encode(hashlib.sha512(content).digest()).decode()}",
        }
        page = self.pages.setdefault(f"/npm/{name}", {"name": name, "versions": {}})
        page["versions"][version] = manifest | {"dist": dist}
        page["dist-tags"] = {"latest": version}

    def runtime(self, name, version, programs, build="0_cpython"):
        """A conda package. `programs` holds the body of a shell script for each name."""
        files = {f"bin/{program}": f"#!/bin/sh\n{body}\n" for program, body in programs.items()}
        index = {"name": name, "version": version, "build": build, "build_number": 0, "subdir": "noarch", "depends": []}
        paths = {"paths_version": 1, "paths": [{"_path": path, "path_type": "hardlink"} for path in files]}
        content = _tar(files | {"info/index.json": json.dumps(index), "info/paths.json": json.dumps(paths)}, "bz2")
        self.pages[f"/conda-forge/noarch/{(filename := f'{name}-{version}-{build}.tar.bz2')}"] = content
        listed = index | {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
        self.pages["/conda-forge/noarch/repodata.json"]["packages"][filename] = listed


def _tar(files, compression="gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as tar:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(text.encode()), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


@contextmanager
def serving(tls=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            registries.requested.append(self.path)
            page = registries.pages.get(unquote(self.path))
            body = page if isinstance(page, bytes) else json.dumps(page or {}).encode()
            self.send_response(404 if page is None and registries.status == 200 else registries.status)
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        registries = Registries(f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield registries
        finally:
            server.shutdown()
