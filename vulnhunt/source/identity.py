"""Which runs are of the same repository."""

import hashlib
import os
import re
from contextlib import suppress

from vulnhunt.errors import InputError
from vulnhunt.source.urls import is_git_url, parse_git_url

_REPO_ID_LENGTH_MAX = 200


def identify(target: str, remote: str | None, repo_id: str | None) -> str:
    """`repo_id`, else the normalised remote (as `SourceRef.remote` has it), else the real path."""
    if repo_id is not None:
        if not repo_id.strip() or len(repo_id) > _REPO_ID_LENGTH_MAX or not repo_id.isprintable():
            raise InputError(f"--repo-id must be 1 to {_REPO_ID_LENGTH_MAX} printable characters.")
        return repo_id.strip()
    for address in (remote, target):
        if address and is_git_url(address):
            with suppress(InputError):
                url = parse_git_url(address)
                if url.scheme == "file":
                    return os.path.realpath(url.path)
                # Two folders of one repository have different paths in their findings, so they share no runs.
                subfolder = address.partition("#")[2] if address is remote else ""
                return f"{url.normalised}#{subfolder}" if subfolder else url.normalised
    if is_git_url(target):
        parse_git_url(target)
    return os.path.realpath(target)


def folder_name(identity: str, owner: str) -> str:
    """A safe slug and a hash. Each owner has a folder of their own for the same identity."""
    slug = re.sub(r"[^a-z0-9]+", "-", identity.rstrip("/").rpartition("/")[2].lower())[:40].strip("-")
    digest = hashlib.sha256(f"{len(owner)}:{owner}{identity}".encode(errors="surrogatepass")).hexdigest()
    return f"{slug or 'repository'}-{digest[:16]}"
