"""One pass over a snapshot's files, in workers, for all who want something of each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct

from vulnhunt.method.target.survey import Manifest
from vulnhunt.source.cache import Cache
from vulnhunt.source.parsing import Parsed, read_file
from vulnhunt.source.worker import WorkerFailed, map_isolated

Result = TypeVar("Result")
FILE_TIMEOUT_S = 20.0


class Results(Struct, Generic[Result]):
    by_path: dict[str, Result] = {}
    failed: dict[str, str] = {}  # why, as `WorkerFailed` says it


class Reading(Struct, Generic[Result], frozen=True):
    """Work on each file that a layer above wants done while the survey has the file parsed."""

    reader: Callable[[Parsed], Result | None]
    cache: Cache[Results[Result]]


async def read_files(root: Path, manifest: Manifest, *readers: Callable[[Parsed], object]) -> list[Results[Any]]:
    """Each reader's results. It answers None for a file that is not its business.

    Where they fail together, each tries the file alone, so that one's failure costs the others nothing.
    """
    results: list[Results[Any]] = [Results() for _ in readers]
    files = [file for file in manifest.files if not file.skipped]
    answers = await map_isolated(read_file, files, root, readers, timeout_s=FILE_TIMEOUT_S)
    for index, (reader, found) in enumerate(zip(readers, results, strict=True)):
        for file, together in zip(files, answers, strict=True):
            answer = together if isinstance(together, WorkerFailed) else together[index : index + 1]
            if isinstance(answer, WorkerFailed) and len(readers) > 1:
                [answer] = await map_isolated(read_file, [file], root, [reader], timeout_s=FILE_TIMEOUT_S)
            if isinstance(answer, WorkerFailed):
                found.failed[file.path] = str(answer)
            elif answer[0] is not None:
                found.by_path[file.path] = answer[0]
    return results
