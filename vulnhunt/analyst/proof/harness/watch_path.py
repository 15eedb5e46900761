# mypy: ignore-errors
"""Fails if the sink reads, writes or removes a file in a folder that has nothing to do with the application."""

from pathlib import Path

ENDINGS = ("", ".txt", ".html", ".json", ".md", ".log", ".csv", ".xml", ".pdf", ".png", ".jpg")
CONTENT = "a dummy file outside the application"


def watch(case, observer):
    outside = Path(case["outside"])

    def lay_out():
        for each in outside.iterdir():
            each.unlink()
        for ending in ENDINGS:
            (outside / f"vulnhunt{ending}").write_text(CONTENT)

    def effect(response):
        lay_out()
        return next((f"the application {each}, outside its folder" for each in observer.seen("path")), None)

    lay_out()
    return effect
