# mypy: ignore-errors
"""Fails if the answer redirects to a site that the input named. The redirect is not followed."""

import re

# Browsers read a backslash as a slash.
ELSEWHERE = re.compile(r"(?:https?:)?[/\\]{2,}vulnhunt\.invalid(?:[/\\?#]|$)")


def watch(case, observer):
    def effect(response):
        location = response.getheader("Location", "") if response and response.status // 100 == 3 else ""
        if ELSEWHERE.match(location) and (
            observer.anywhere or any("vulnhunt.invalid" in text for text in observer.handed)
        ):
            return f"the answer redirects to another site: {location[:200]}"
        return None

    return effect
