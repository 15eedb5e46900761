# mypy: ignore-errors
"""Find which of the requests and values in plan.json make a benign and a hostile input. Not part of a reproduction."""

import copy
import json
import os
import re
import time
from urllib.parse import quote

from reproduce import HERE, start

SEARCH_S = 15  # for a visitor, and again for an account
HOSTILE_MAX = 400


def filled(shape, value):
    text = json.dumps(shape).replace("@PATH@", quote(value, safe="/;$()&*'=@:!,+"))
    return json.loads(text.replace("@VALUE@", json.dumps(value)[1:-1]))


def linked(driver, shapes):
    """With no table of routes, the links of the front page are tried too."""
    try:
        page = driver.send({"method": "GET", "path": "/"})[1].text
    except Exception:
        return shapes
    paths = list(dict.fromkeys(re.findall(r"""(?:href|action)=["']?(/[\w/-]+)["'?\s>]""", page)))[:30]
    return [
        {**shape, "path": path}
        for shape in shapes
        for path in (shape["path"], *(paths if shape["path"] == "/" else ()))
    ]


def completed(shape, response):
    """The shape with the fields that FastAPI says are missing, if it says so."""
    try:
        problems = json.loads(response.text)["detail"] if response.status == 422 else ()
        more = copy.deepcopy(shape)
        for place, name in (each["loc"] for each in problems if "missing" in each["type"] and len(each["loc"]) == 2):
            key = {"query": "query", "header": "headers"}.get(place) or ("form" if "form" in shape else "json")
            more.setdefault(key, {})[name] = "dummy@example.com" if "mail" in name else "1"
    except (AttributeError, LookupError, TypeError, ValueError):
        return shape
    return more


def search(driver, observer, plan, shapes):
    observer.attempt(driver, filled(shapes[0], plan["benign"][0]))  # what it loads is not charged to the search
    driver.timeout_s = 8  # a wrong guess may hang
    deadline = time.monotonic() + SEARCH_S
    steps = {tuple(step) for step in observer.case["steps"]}
    ways = []
    cut_short = False
    for shape in shapes:
        if ways and time.monotonic() > deadline - SEARCH_S / 2:
            cut_short = True
            break
        for value in plan["benign"]:
            effect = observer.attempt(driver, filled(shape, value))
            if (more := completed(shape, observer.response)) != shape:
                shape = more
                effect = observer.attempt(driver, filled(shape, value))
            state = {"entered": observer.entered, "reached": observer.reached, "error": observer.error}
            progress = (observer.entered, observer.reached, bool(observer.handed), len(observer.lines & steps))
            if not effect:
                ways.append((progress, shape, value, {**state, "outcome": observer.outcome}))
            if observer.reached and not observer.error:
                break
    ways.sort(key=lambda way: (way[0], not way[3]["error"]), reverse=True)
    report = {**(ways[0][3] if ways else {}), "tried": 0, "held": 0, "broke": 0, "cut_short": cut_short}
    done = []
    # Where some routes lead to the sink, the others are not worth a hostile request.
    routes = {shape.get("path") for (_, reached, *_), shape, _, _ in ways if reached}
    ways = [way for way in ways if not routes or way[1].get("path") in routes]
    for (entered, *_), shape, benign, _ in ways:
        if not entered or shape in done:
            continue
        if done and (time.monotonic() > deadline or report["tried"] > HOSTILE_MAX):
            return {**report, "cut_short": True}
        done.append(shape)
        for value in (*plan["whole"], *plan["breakouts"]):
            report["tried"] += 1
            effect = observer.attempt(driver, filled(shape, value))
            report["reached"] |= observer.reached
            report["held"] += bool(observer.reached and observer.handed and not observer.error)
            report["broke"] += bool(observer.reached and (observer.error or observer.response is None))
            if effect:
                inputs = {"benign": filled(shape, benign), "hostile": filled(shape, value)}
                return {**report, **inputs, "effect": effect, "whole": value in plan["whole"]}
    return report


def job(driver, observer):
    shapes = linked(driver, PLAN["shapes"]) if PLAN["follow_links"] else PLAN["shapes"]
    report = search(driver, observer, PLAN, shapes)
    if "effect" not in report and not report.get("reached") and PLAN["may_sign_in"]:
        try:
            driver.sign_in()
        except Exception as error:
            return json.dumps({**report, "error": report.get("error") or observer.describe(error)})
        report = {**search(driver, observer, PLAN, shapes), "signed_in": True}
    return json.dumps(report)


with open(os.path.join(HERE, "plan.json")) as file:
    PLAN = json.load(file)
start(job)
