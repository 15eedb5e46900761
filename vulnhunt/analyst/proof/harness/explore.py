# mypy: ignore-errors
"""Find which of the requests and values in plan.json make a benign and a hostile input. Not part of a reproduction."""

import json
import os
import re
import time
from urllib.parse import quote

from reproduce import HERE, start

SEARCH_S = 12  # for a visitor, and again for an account
HOSTILE_MAX = 400


def filled(shape, value):
    text = json.dumps(shape).replace("@PATH@", quote(value, safe="/;$()&*'=@:!,+"))
    return json.loads(text.replace("@VALUE@", json.dumps(value)[1:-1]))


def linked(driver, shapes):
    """With no table of routes, the links of the front page are tried too."""
    try:
        page = driver.send({"method": "GET", "path": "/"})[1].text
    except Exception:
        return []
    paths = list(dict.fromkeys(re.findall(r"""(?:href|action)=["']?(/[\w/-]+)["'?\s>]""", page)))[:30]
    return [{**shape, "path": path} for shape in shapes if shape["path"] == "/" for path in paths]


def search(driver, observer, plan, shapes):
    deadline = time.monotonic() + SEARCH_S
    steps = {tuple(step) for step in observer.case["steps"]}
    ways = []
    for shape in shapes:
        for value in plan["benign"]:
            effect = observer.attempt(driver, filled(shape, value))
            state = {"entered": observer.entered, "reached": observer.reached, "error": observer.error}
            progress = (observer.entered, observer.reached, bool(observer.handed), len(observer.lines & steps))
            if not effect:
                ways.append((progress, shape, value, {**state, "outcome": observer.outcome}))
            if observer.reached and not observer.error:
                break
        if time.monotonic() > deadline - SEARCH_S / 2:
            break
    ways.sort(key=lambda way: (way[0], not way[3]["error"]), reverse=True)
    report = {**(ways[0][3] if ways else {}), "tried": 0}
    done = []
    # Where some routes lead to the sink, the others are not worth a hostile request.
    routes = {shape.get("path") for (_, reached, *_), shape, _, _ in ways if reached}
    ways = [way for way in ways if not routes or way[1].get("path") in routes]
    for (entered, *_), shape, benign, _ in ways:
        if not entered or shape in done or time.monotonic() > deadline or report["tried"] > HOSTILE_MAX:
            continue
        done.append(shape)
        for value in (*plan["whole"], *plan["breakouts"]):
            report["tried"] += 1
            effect = observer.attempt(driver, filled(shape, value))
            report["reached"] |= observer.reached
            if effect:
                inputs = {"benign": filled(shape, benign), "hostile": filled(shape, value)}
                return {**report, **inputs, "effect": effect, "whole": value in plan["whole"]}
    return report


def job(driver, observer):
    shapes = PLAN["shapes"] + (linked(driver, PLAN["shapes"]) if PLAN["follow_links"] else [])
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
