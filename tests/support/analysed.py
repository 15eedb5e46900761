"""Analyses a target that a test writes, through a real snapshot, survey and workers."""

from vulnhunt.analyst.analysis import EXAMINING, analyse
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot


async def source_of(folder, files, diff=None):
    for path, text in files.items():
        (folder / "target" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "target" / path).write_text(text)
    await take_snapshot(str(folder / "target"), folder / "snapshot", diff=diff)
    return await open_source(folder / "snapshot", EXAMINING)


async def analysed(folder, files):
    return await analyse(await source_of(folder, files))
