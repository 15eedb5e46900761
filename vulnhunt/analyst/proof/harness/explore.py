# mypy: ignore-errors
"""Find which of the requests and values in plan.json make a benign and a hostile input. Not part of a reproduction."""

import collections
import contextlib
import copy
import json
import re
import time
from urllib.parse import quote

from application import HERE
from client import NO_ANSWER, SIGN_IN, Session, accounts, missing_fields
from reproduce import start

SEARCH_S = 15  # for a visitor, and again for an account
WAYS_MIN = 8  # benign requests that are sent however busy the machine is
HOSTILE_MAX = 400
REFUSALS_MAX = 2  # of one method and path, after which other parameters will not help


def filled(shape, value):
    text = json.dumps(shape).replace("@PATH@", quote(value, safe="/;$()&*'=@:!,+"))
    return json.loads(text.replace("@VALUE@", json.dumps(value)[1:-1]))


def links(session):
    """With no table of routes, the links of the front page are tried too."""
    try:
        page = session.send({"method": "GET", "path": "/"}).text
    except NO_ANSWER:
        return []
    return list(dict.fromkeys(re.findall(r"""(?:href|action)=["']?(/[\w/-]+)["'?\s>]""", page)))[:40]


def moved(shape, path):
    return {**shape, "path": path, **({"form_page": path} if "form_page" in shape else {})}


def completed(shape, response):
    """The shape with the fields that the application says are missing, if it says so."""
    more = copy.deepcopy(shape)
    for place, name in missing_fields(response):
        key = {"query": "query", "header": "headers"}.get(place) or ("form" if "form" in shape else "json")
        more.setdefault(key, {})[name] = "dummy@example.com" if "mail" in str(name) else "1"
    return more


class Search:
    def __init__(self, session, observer, *, account_is_next=False):
        self.session, self.observer, self.account_is_next = session, observer, account_is_next
        self.steps = {tuple(step) for step in observer.case["steps"]}
        self.counts = {"tried": 0, "held": 0, "broke": 0, "cut_short": False}
        self.refusals = collections.Counter()
        self.ways, self.attacked = [], []
        observer.attempt(session, filled(PLAN["shapes"][0], PLAN["benign"][0]))  # what it loads is not charged
        session.timeout_s = 8  # a wrong guess may hang
        self.deadline = time.monotonic() + SEARCH_S

    def probe(self, shape):
        """How far benign values get in this shape."""
        observer, place, ways = self.observer, (shape.get("method"), shape.get("path")), []
        for value in PLAN["benign"]:
            if self.refusals[place] >= REFUSALS_MAX:
                break
            effect = observer.attempt(self.session, filled(shape, value))
            if (more := completed(shape, observer.response)) != shape:
                shape = more
                effect = observer.attempt(self.session, filled(shape, value))
            state = {"entered": observer.entered, "reached": observer.reached, "error": observer.error}
            state["refused"] = self.is_refused(observer.response)
            self.refusals[place] += state["refused"]
            progress = (observer.entered, observer.reached, bool(observer.handed), len(observer.lines & self.steps))
            if not effect:
                ways.append(((*progress, not observer.error), shape, value, {**state, "outcome": observer.outcome}))
            if observer.reached and not observer.error:
                break
        self.ways += ways
        return max(ways, key=rank, default=None)

    def is_refused(self, response):
        if response is None or self.observer.reached:
            return False
        if response.redirects:
            # A handler may itself send a visitor to sign in, before it reads the input.
            is_early = self.account_is_next and not self.observer.lines & self.steps
            return bool(SIGN_IN.search(response.location)) and (is_early or not self.observer.entered)
        return response.status in (401, 404, 405) and not self.observer.entered

    def attack(self, way):
        observer, (_, shape, benign, state) = self.observer, way
        if shape in self.attacked:
            return None
        self.attacked.append(shape)
        for value in (*PLAN["whole"], *PLAN["breakouts"]):
            effect = observer.attempt(self.session, filled(shape, value))
            state["reached"] |= observer.reached
            failed = observer.response is None or observer.response.status >= 500
            self.counts["tried"] += 1
            self.counts["held"] += bool(observer.reached and observer.handed and not observer.error)
            self.counts["broke"] += bool(observer.reached and (observer.error or failed))
            if effect:
                inputs = {"benign": filled(shape, benign), "hostile": filled(shape, value)}
                return {**state, **self.counts, **inputs, "effect": effect, "whole": value in PLAN["whole"]}
        return None

    def is_over(self, early_s=0):
        over = time.monotonic() > self.deadline - early_s or self.counts["tried"] > HOSTILE_MAX
        self.counts["cut_short"] |= over
        return over

    def shapes(self, paths):
        """A handler that serves many paths is tried first on those that get furthest along the trace."""
        shapes = PLAN["shapes"]
        own = [each for each in shapes if each.get("path") == shapes[0].get("path")]
        firsts = list({each.get("method"): each for each in reversed(own)}.values())
        reach = {}
        for path in paths:
            if time.monotonic() < self.deadline - SEARCH_S / 2:
                ways = filter(None, (self.probe(moved(each, path)) for each in firsts))
                reach[path] = max((rank(way)[:4] for way in ways), default=())
                if reach[path][:2] == (True, True) and len(self.steps) <= reach[path][3]:
                    break
        best = [path for path in reach if reach[path] == max(reach.values())]
        yield from (moved(each, path) for each in own for path in best[:3])
        yield from shapes
        if not any(state["reached"] for *_, state in self.ways):
            yield from (moved(each, path) for each in own for path in paths if path not in best[:3])

    def run(self, paths):
        for shape in self.shapes(paths):
            if len(self.ways) >= WAYS_MIN and self.is_over(SEARCH_S / 3):
                break
            way = self.probe(shape)
            # The first that gets there is likely to be right, and so is any that is seen to carry the value.
            if way and way[3]["reached"] and (rank(way)[2] or not self.attacked) and (found := self.attack(way)):
                return found
        self.ways.sort(key=rank, reverse=True)
        # Where some routes lead to the sink, the others are not worth a hostile request.
        routes = {shape.get("path") for _, shape, _, state in self.ways if state["reached"]}
        for way in (each for each in self.ways if not each[3]["refused"]):
            if way[3]["entered"] and (not routes or way[1].get("path") in routes) and way[1] not in self.attacked:
                if self.attacked and self.is_over():
                    break
                if found := self.attack(way):
                    return found
        reached = any(way[3]["reached"] for way in self.ways)
        return {**(self.ways[0][3] if self.ways else {}), **self.counts, "reached": reached}


def rank(way):
    return way[0]


def job(application, session, observer):
    paths = PLAN["paths"] + (links(session) if PLAN["follow_links"] else [])
    visitor = Search(session, observer, account_is_next=PLAN["may_sign_in"])
    report = visitor.run(paths)
    if "effect" not in report and not report["reached"] and PLAN["may_sign_in"]:
        member = Session(session.address, application.start)
        with contextlib.suppress(*NO_ANSWER):
            seems_in = member.enter(accounts(application.start)[0])
            report = Search(member, observer).run(paths)
            report["signed_in"] = seems_in or report["reached"]
            # The handler may have turned the visitor away for a missing field, and not for the lack of an account.
            if "effect" in report and any(state["refused"] and state["entered"] for *_, state in visitor.ways):
                report["signed_in"] = not observer.attempt(session, report["hostile"])
    return json.dumps({**report, "output": application.output()[-4000:]})


PLAN = json.loads((HERE / "plan.json").read_text())
start(job)
