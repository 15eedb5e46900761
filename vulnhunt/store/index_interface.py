"""What a store must do for the index of findings and its webhooks. The rules of `interface` hold here too."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from vulnhunt.formats.run import Run
from vulnhunt.method.index.events import Event
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, Page, RepoQuery
from vulnhunt.method.index.repository import Counted
from vulnhunt.method.index.results import Tracked
from vulnhunt.method.index.rows import Decided, Finding, Overview, Repo
from vulnhunt.source.identity import folder_name
from vulnhunt.store.rows import Status

Audiences: TypeAlias = Collection[str] | None  # the asker's user, and each `shared_audience`; None sees all
Keys: TypeAlias = Collection[str] | None  # of repositories that the asker may see; None does not narrow


def shared_audience(repo_key: str) -> str:
    """No user's name has a slash."""
    return f"/{repo_key}"


def repo_of(repo: str, repo_key: str, target: str, user: str) -> Repo:
    """With no run yet."""
    return Repo(repo=repo, repo_key=repo_key, target=target, user=None if repo_key == folder_name(repo, "") else user)


class Unindexed(NamedTuple):
    run_id: str
    repo_key: str
    ended_at: str


class Delivery(NamedTuple):
    hook: str
    event: Event
    due: str
    attempts: int


class IndexReader(Protocol):
    def unindexed(self, run_id: str | None = None) -> list[Unindexed]:
        """In the order of their endings."""

    def unreadable(self) -> list[str]: ...

    def expired(self, now: str) -> list[str]:
        """The repositories in which a decision has had its last day."""

    def key_of(self, run_id: str) -> str: ...

    def counted(self, run_ids: Collection[str]) -> list[tuple[str, str, tuple[Counted, ...]]]:
        """Each run with its repository. Those of which nothing can be dismissed are left out."""

    def named(self, name: str, audiences: Audiences) -> list[Repo]: ...

    def tracked(
        self, audiences: Audiences, *, ids: Collection[str] | None = None, key: str | None = None
    ) -> list[Tracked]: ...

    def findings(self, asked: FindingQuery, audiences: Audiences, keys: Keys) -> Page[Finding]: ...

    def decisions(self, asked: DecisionQuery, audiences: Audiences, keys: Keys) -> Page[Decided]: ...

    def repos(self, asked: RepoQuery, audiences: Audiences, keys: Keys, now: str) -> Page[Repo]: ...

    def overview(self, asked: OverviewQuery, audiences: Audiences, now: str) -> Overview: ...

    def due(self, hook: str, now: str) -> Delivery | None:
        """The one that has been due for longest."""

    def owed(self) -> dict[str, int]:
        """How many deliveries each hook has not had."""


class IndexWriter(IndexReader, Protocol):
    def add(self, status: Status, run: Run | None, now: str) -> None:
        """`run` is None if the folder cannot be read. A run counts once, however many processes bring it."""

    def decide(self, decided: Sequence[Decided], keys: Iterable[str], now: str) -> tuple[Decided, ...]:
        """Gives each as it then stands. Decisions that have expired end, in these repositories and those of `keys`."""

    def list_targets(self, user: str, name: str, repos: Sequence[Repo], now: str) -> None:
        """They replace what the user's list of that name held."""

    def name_hooks(self, names: Sequence[str], now: str, forget_before: str) -> None:
        """A hook that no daemon has named since then is forgotten, with what it is owed."""

    def announce(self, event: Event, now: str) -> None:
        """Once, however often it is asked for."""

    def move_delivery(self, delivery: Delivery, to: str | None) -> bool:
        """Make it due at another time, or never. False if it was moved since it was read."""
