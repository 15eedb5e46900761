"""The far end of `worker`: reads jobs from one socket and answers once for each item."""

import gc
import os
import pickle
import resource
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

MEMORY_BYTES_MAX = 3 * 2**30
RECURSION_MAX = 8000  # enough to lower, and then to walk, a tree of the greatest depth allowed
HEADER_BYTES = 8
OBJECTS_PER_COLLECTION = 50_000  # trees hold no cycles, and looking for some at the usual rate took a sixth of the time


def frame(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(HEADER_BYTES) + data


def _answer(function: Any, arguments: tuple[object, ...]) -> bytes:
    try:
        return frame(("returned", function(*arguments)))
    except MemoryError:
        return frame(("failed", "ran out of memory"))
    except RecursionError:
        return frame(("failed", "is nested too deeply"))
    except Exception as error:
        error.add_note(traceback.format_exc())
        try:
            answer = frame(("raised", error))
            pickle.loads(answer[HEADER_BYTES:])
        except Exception:
            return frame(("failed", f"raised {type(error).__name__}"))
        return answer


def serve(descriptor: int) -> None:
    sys.setrecursionlimit(RECURSION_MAX)
    gc.set_threshold(OBJECTS_PER_COLLECTION, 5, 20)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES_MAX, MEMORY_BYTES_MAX))
    with open(descriptor, "rb") as jobs, open(os.dup(descriptor), "wb") as answers:
        while header := jobs.read(HEADER_BYTES):
            sys.path[:], timeout_s, job = pickle.loads(jobs.read(int.from_bytes(header)))
            try:
                function, calls = pickle.loads(job)
            except Exception as error:
                answers.write(frame(("unusable", error)))
                answers.flush()
                continue
            for arguments in calls:
                # If the parent is killed, nobody else would end a call that hangs.
                signal.alarm(int(min(timeout_s, 86400)) + 5)
                answer = _answer(function, arguments)
                signal.alarm(0)
                answers.write(answer)
                answers.flush()
            function = calls = job = answer = arguments = None  # type: ignore[assignment]


if __name__ == "__main__":
    serve(int(sys.argv[1]))
