"""Git, run only on a git folder of our own making.

A checkout's configuration can name programs, and its git folder can point at other people's files. So git is never
started in a target: the refs and the index are copied into a fresh git folder, beside a configuration that we write.
"""

import base64
import os
import re
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from anyio.from_thread import check_cancelled

from vulnhunt.errors import InputError
from vulnhunt.source.access import Folder, Reader, open_folder
from vulnhunt.source.urls import GitUrl, is_git_url, parse_git_url

DEADLINE_S = 600.0
HISTORY_BYTES_MAX = 16 * 2**30
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.askPass": "",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "http.followRedirects": "false",  # or an allowed host could send us to any other
    "safe.bareRepository": "all",
}
# A credential helper may read any variable. These would turn git to another repository, overrule our settings, or
# print a password; and a model's key is no business of git's.
_WITHHELD = re.compile(
    r"GIT_(\w*(DIR|DIRECTORY|DIRECTORIES|_FILE|PATHSPECS)|WORK_TREE|NAMESPACE|PREFIX|QUARANTINE_PATH|DEFAULT_\w+"
    r"|CONFIG|CONFIG_PARAMETERS|TRACE\w*|CURL_VERBOSE)|\w+_API_KEY|(ANTHROPIC|OPENAI|VULNHUNT)_\w+"
)
_REDIRECTED = re.compile(r"returned error: 30[12378]")
_NO_PASSWORD = re.compile(r"could not read Password|unable to get password|Authentication failed")


class Blob(NamedTuple):
    mode: int
    oid: str
    size: int


class Repository:
    """Call its methods from a worker thread of anyio; they end soon after a cancellation."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / "git"
        self._own_folder = self.folder  # that of the work tree, which differs only if it is a linked one
        self.work = scratch / "work"  # holds only folders and ignore files
        self.prefix = ""  # of the target in the work tree, with its last slash
        self.remote: str | None = None
        self.users_own_ignores = False
        self._fetching: tuple[str, Mapping[str, str]] | None = None
        self._copied_bytes = 0
        self.folder.mkdir(mode=0o700)
        self.work.mkdir()

    def run(
        self,
        *arguments: str,
        feed: bytes = b"",
        into: IO[bytes] | None = None,
        accept: tuple[int, ...] = (0,),
        users_settings: Mapping[str, str] | None = None,
    ) -> bytes:
        """With `users_settings`, git also reads the configuration of the user that we run as."""
        environment = {
            "PATH": os.pathsep.join(entry for entry in os.get_exec_path() if os.path.isabs(entry)),
            "LC_ALL": "C",
            "GIT_TERMINAL_PROMPT": "0",
            "GCM_INTERACTIVE": "never",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_ALLOW_PROTOCOL": "https:http:ssh:git",
            "GIT_CEILING_DIRECTORIES": str(self.work.parent),
            "SSH_ASKPASS_REQUIRE": "never",  # and in a session of its own, ssh has no terminal to ask on
        }
        if arguments[0] not in ("clone", "config", "diff"):
            environment["GIT_DIR"] = str(self._own_folder)
        if users_settings is None:
            environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        else:
            environment = {k: v for k, v in os.environ.items() if not _WITHHELD.fullmatch(k)} | environment
        settings = {**_SETTINGS, **(users_settings or {})}
        theirs = int(count) if re.fullmatch("[0-9]{1,4}", count := environment.get("GIT_CONFIG_COUNT", "")) else 0
        environment["GIT_CONFIG_COUNT"] = str(theirs + len(settings))
        for number, (key, value) in enumerate(settings.items(), theirs):
            environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        status, output, errors = _finish(["git", *arguments], self.work, environment, feed, into)
        if status not in accept:
            said = " ".join(errors.decode(errors="replace").replace(str(self.folder), ".git").split())[-400:]
            raise InputError(f"git {arguments[0]} failed: {''.join(c if c.isprintable() else '?' for c in said)}")
        return output

    def clone(self, url: GitUrl, ref: str | None, with_history: bool) -> None:
        address, shallow = url.plain, [] if with_history or ref else ["--depth=1"]
        settings, *other_settings = _ways_to_sign_in(url)
        while True:
            try:
                clone = ("clone", "--quiet", "--bare", "--template=", *shallow, "--", address, str(self.folder))
                self.run(*clone, users_settings=settings)
                break
            except InputError as error:
                said = str(error)
            if shallow and "does not support shallow" in said:
                shallow = []
            elif _REDIRECTED.search(said) and not address.endswith(".git"):
                address = address.rstrip("/").removesuffix(".git") + ".git"  # where GitLab would send us
            elif other_settings and (_NO_PASSWORD.search(said) or "error: 40" in said):
                settings = other_settings.pop()
            else:
                said = re.sub(r"(?<=://)[^/\s]*@", "", said)
                is_moved = _REDIRECTED.search(said) or address != url.plain
                hint = " The host redirects, and redirects are not followed. Give the address that it leads to."
                raise InputError(f"Cannot fetch {url.plain}.{hint if is_moved else ''} {said}")
        self.remote = url.plain
        self._fetching = (address, settings)

    def adopt(self, own: Folder, common: Folder, common_path: str) -> None:
        """Take what git needs from a checkout's git folders, which differ only in a linked work tree."""
        (self.folder / "target-config").write_bytes(common.read("config") or b"")
        listed = self.run("config", "--file", str(self.folder / "target-config"), "--no-includes", "--list", "-z")
        config = dict(entry.partition("\n")[::2] for entry in os.fsdecode(listed).split("\0"))
        extensions = [
            f"{key} = {value}\n"
            for key, value in (("objectformat", "sha256"), ("refstorage", "reftable"))
            if config.get(f"extensions.{key}") == value
        ]
        (self.folder / "config").write_text("[core]\nrepositoryformatversion = 1\n[extensions]\n" + "".join(extensions))
        remotes = [value for key, value in config.items() if re.fullmatch(r"remote\..*\.url", key)]
        if (remote := config.get("remote.origin.url") or next(iter(remotes), "")) and is_git_url(remote):
            with suppress(InputError):
                url = parse_git_url(remote)
                if url.scheme != "file":
                    self.remote = url.plain + (f"#{self.prefix.rstrip('/')}" if self.prefix else "")
        for name in ("refs", "objects/info", "info"):
            (self.folder / name).mkdir(parents=True)
        self._copy(common, ["refs", "packed-refs", "reftable", "shallow"], self.folder)
        shared_indexes = [name for name in own.names() if name.startswith("sharedindex.")]
        of_work_tree = ["HEAD", "FETCH_HEAD", "ORIG_HEAD", "index", *shared_indexes]
        if own.holds("commondir"):  # with reftable, its HEAD is in a table of its own, and the file is a placeholder
            self._copy(common, ["HEAD"], self.folder)
            self._own_folder = self.folder / "worktrees/linked"
            self._own_folder.mkdir(parents=True)
            (self._own_folder / "commondir").write_text("../..\n")
            of_work_tree += "refs", "reftable"
        self._copy(own, of_work_tree, self._own_folder)
        (self.folder / "info/exclude").write_bytes(common.read("info/exclude") or b"")
        if common.reader is None or common.reader.uid == os.geteuid():
            self.users_own_ignores = True
            (self.folder / "objects/info/alternates").write_bytes(os.fsencode(f"{common_path}/objects\n"))
        else:
            with common.folder("objects") as objects:
                self._copy(
                    objects, filter(re.compile("pack|[0-9a-f]{2}").fullmatch, objects.names()), self.folder / "objects"
                )

    def _copy(self, source: Folder, names: Iterable[str], destination: Path, depth: int = 0) -> None:
        for name in names:
            check_cancelled()
            with suppress(FileNotFoundError):
                status = source.status(name)
                if stat.S_ISDIR(status.st_mode) and depth < 32:
                    (destination / name).mkdir(exist_ok=True)
                    with source.folder(name) as inner:
                        self._copy(inner, inner.names(), destination / name, depth + 1)
                elif stat.S_ISREG(status.st_mode):
                    with source.open(name) as file, open(destination / name, "wb") as copy:
                        while chunk := file.read(2**20):
                            check_cancelled()
                            self._copied_bytes += copy.write(chunk)
                            if self._copied_bytes > HISTORY_BYTES_MAX:
                                raise InputError("The target's git folder is over 16 GiB. Audit a shallow clone.")

    def find_commit(self, name: str) -> str | None:
        found = self.run(
            "rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}", accept=(0, 1, 128)
        )
        return found.decode().strip() if re.fullmatch(rb"[0-9a-f]{40,64}\n", found) else None

    def commit(self, name: str, flag: str) -> str:
        found = self.find_commit(name) or self.find_commit(f"refs/remotes/origin/{name}")
        if not found and self._fetching:
            found = self.find_commit(name.removeprefix("origin/"))
            if not found and re.fullmatch(r"\w[\w./-]*", name):  # such as refs/pull/7/head, which no clone brings
                url, settings = self._fetching
                with suppress(InputError):
                    self.run("fetch", "--quiet", "--no-recurse-submodules", "--", url, name, users_settings=settings)
                    found = self.find_commit("FETCH_HEAD")
        if not found:
            raise InputError(f"{flag}: the repository has no commit, branch or tag {name!r}.{self._shallow_advice()}")
        return found

    def merge_base(self, base: str, head: str) -> str:
        if found := self.run("merge-base", base, head, accept=(0, 1)).decode().strip():
            return found
        raise InputError(f"--diff: {base[:12]} and {head[:12]} have no common ancestor here.{self._shallow_advice()}")

    def first_parents(self, commit: str) -> tuple[str, ...]:
        """The commit and its branch's own past, without the commits of branches that were merged into it."""
        return tuple(
            self.run("rev-list", "--first-parent", "--max-count=200", commit, "--", accept=(0, 128)).decode().split()
        )

    def _shallow_advice(self) -> str:
        if not (self.folder / "shallow").exists():
            return ""
        return " This is a shallow clone: fetch the base with `git fetch --unshallow origin BRANCH`, or clone in full."

    def blobs(self, commit: str) -> dict[str, Blob]:
        """What a commit holds under the target, by path from the target."""
        blobs = {}
        listed = self.run("ls-tree", "-r", "-l", "-z", "--full-tree", commit, "--", *self._pathspec())
        for entry in filter(None, os.fsdecode(listed).split("\0")):
            facts, _, path = entry.partition("\t")
            mode, _, oid, size = facts.split()
            if path.startswith(self.prefix):
                blobs[path.removeprefix(self.prefix)] = Blob(int(mode, 8), oid, int(size) if size.isdigit() else 0)
        return blobs

    def tracked(self) -> dict[str, int]:
        """The mode of each path in the index; 0 for one that a sparse checkout leaves out."""
        modes = {}
        for entry in os.fsdecode(self.run("ls-files", "-z", "-t", "--stage", "--", *self._pathspec())).split("\0"):
            facts, _, path = entry.partition("\t")
            if path and path.startswith(self.prefix):
                modes[path.removeprefix(self.prefix)] = 0 if facts[0] == "S" else int(facts.split()[1], 8)
        return modes

    def _pathspec(self) -> list[str]:
        return [f":(literal){self.prefix}"] if self.prefix else []

    def contents(self, oids: list[str]) -> Iterable[bytes]:
        """Each blob as it is stored, with no filter or attribute applied."""
        with open(self.folder / "batch", "w+b") as batch:
            self.run("cat-file", "--batch", feed="".join(f"{oid}\n" for oid in oids).encode(), into=batch)
            batch.seek(0)
            for oid in oids:
                check_cancelled()
                if not (size := batch.readline().split()[-1]).isdigit():
                    raise InputError(
                        f"The repository lacks object {oid[:12]}. If it is a partial clone, clone in full."
                    )
                yield batch.read(int(size) + 1)[:-1]

    def file_at(self, commit: str, path: str, bytes_max: int) -> bytes | None:
        """By its path from the repository's root. None if the commit has nothing there."""
        if not (listed := self.run("ls-tree", "-l", "-z", "--full-tree", commit, "--", f":(literal){path}")):
            return None
        mode, _, oid, size = listed.partition(b"\t")[0].decode().split()
        if not mode.startswith("100") or int(size) > bytes_max:
            raise InputError(f"In commit {commit[:12]}, {path!r} is not a plain file of at most {bytes_max:,} bytes.")
        return b"".join(self.contents([oid]))

    def learn_ignores(self, path: str, rules: bytes | None) -> None:
        """Make a folder, named from the top of the work tree, known to `ignored`."""
        (self.work / path).mkdir(parents=True, exist_ok=True)
        if rules and not (self.work / path / ".gitignore").is_dir():
            (self.work / path / ".gitignore").write_bytes(rules)

    def ignored(self, paths: list[str]) -> set[str]:
        """Those of `paths`, named from the target, that the rules learnt so far ignore."""
        if not paths:
            return set()
        start = f"./{self.prefix}"
        feed = os.fsencode("".join(f"{start}{path}\0" for path in paths))
        settings: dict[str, str] | None = {} if self.users_own_ignores else None
        found = self.run(
            "check-ignore", "--no-index", "--stdin", "-z", feed=feed, accept=(0, 1), users_settings=settings
        )
        return {path.removeprefix(start) for path in os.fsdecode(found).split("\0") if path}


def _ways_to_sign_in(url: GitUrl) -> list[dict[str, str]]:
    """As settings. They go in the environment, since any user can read a command line, and git writes a URL to disk."""
    if url.scheme not in ("http", "https") or not (url.user or url.password):
        return [{}]
    token = base64.b64encode(f"{url.user}:{url.password}".encode()).decode()
    given = {"http.extraHeader": f"Authorization: Basic {token}", "credential.helper": ""}
    # A name alone is a user whose password a helper has, or else a token.
    return [given] if url.password else [{"credential.username": url.user}, given]


def _finish(
    command: list[str], folder: Path, environment: dict[str, str], feed: bytes, into: IO[bytes] | None
) -> tuple[int, bytes, bytes]:
    if not shutil.which("git", path=environment["PATH"]):
        raise InputError("The target is a git repository, but git is not installed. Install git 2.32 or later.")
    deadline = time.monotonic() + DEADLINE_S
    with tempfile.TemporaryFile() as given:
        given.write(feed)
        given.seek(0)
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=given,
            stdout=into or subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            try:
                while time.monotonic() < deadline:
                    check_cancelled()
                    with suppress(subprocess.TimeoutExpired):
                        output, errors = process.communicate(timeout=0.1)
                        return process.returncode, output or b"", errors
                raise InputError(f"git {command[1]} did not finish in {DEADLINE_S:g} s.")
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)


def _git_folder(folder: Folder, path: str, is_target: bool) -> str | None:
    if folder.holds(".git/HEAD"):
        return os.path.join(path, ".git")
    if (pointer := folder.read(".git", 4096)) and pointer.startswith(b"gitdir:") and b"\0" not in pointer:
        return os.path.realpath(os.path.join(path, os.fsdecode(pointer.removeprefix(b"gitdir:").strip())))
    if is_target and all(map(folder.holds, ("HEAD", "objects/pack", "refs/heads", "config"))):
        return path
    return None


def find_repository(target: str, scratch: Path, reader: Reader | None, bare_too: bool) -> Repository | None:
    """The repository that the real path `target` is in, if any."""
    with open_folder(target, reader) as folder:
        owners = {0, folder.status().st_uid, reader.uid if reader else os.geteuid()}
    for top in map(str, (Path(target), *Path(target).parents)):
        with open_folder(top, reader) as folder:
            if not (own_path := _git_folder(folder, top, bare_too and top == target)):
                continue
            if top != target and folder.status(".git").st_uid not in owners:
                return None  # a stranger's repository above the target, as in /tmp, must not decide what is ignored
        try:
            with open_folder(own_path, reader) as own:
                pointer = os.fsdecode((own.read("commondir", 4096) or b".").replace(b"\0", b"").strip())
                common_path = os.path.realpath(os.path.join(own_path, pointer))
                with open_folder(common_path, reader) as common:
                    repository = Repository(scratch)
                    repository.prefix = "" if top == target else os.path.relpath(target, top) + "/"
                    repository.adopt(own, common, common_path)
        except (PermissionError, FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"The git folder of {top!r} is missing or cannot be read, so what it ignores is unknown. "
                "Repair it, or audit a copy without .git."
            ) from None
        for above in reversed(Path(repository.prefix).parents):
            with open_folder(os.path.join(top, above), reader) as folder:
                repository.learn_ignores(str(above), folder.read(".gitignore"))
        repository.learn_ignores(repository.prefix, None)
        return repository
    return None
