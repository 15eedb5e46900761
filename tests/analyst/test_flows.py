"""Each file in cases/ is a small project. `=== PATH` starts a file in it.

`! CWE` marks a line with a lead, and `! -CWE` one with a hardening note.
"""

import re
from pathlib import Path

import pytest

from tests.support.analysed import analysed

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("case", sorted((Path(__file__).parent / "cases").glob("*.txt")), ids=lambda path: path.stem)
async def test_the_marked_lines_and_no_others_have_leads(tmp_path, case):
    _, *pieces = re.split(r"^=== (.+)\n", case.read_text(), flags=re.MULTILINE)
    files = dict(zip(pieces[::2], pieces[1::2], strict=True))
    lines = {(path, number): line for path, text in files.items() for number, line in enumerate(text.split("\n"), 1)}
    expected = {(*place, int(cwe)) for place, line in lines.items() for cwe in re.findall(r" ! (-?\d+)", line)}
    analysis = await analysed(tmp_path, files)
    found = {(at.file, at.line, lead.cwe) for lead in analysis.leads for at in (lead.root_cause, *lead.places)}
    found |= {(note.root_cause.file, note.root_cause.line, -note.cwe) for note in analysis.notes}
    assert analysis.skipped == ()
    wrong = [f"{'missed' if each in expected else 'extra'} {each}: {lines[each[:2]]}" for each in expected ^ found]
    assert not wrong, "\n".join(wrong)


async def test_one_input_among_very_many_in_a_statement_is_not_lost(tmp_path):
    keys = [f"n{each}" for each in range(40)]
    route = f"""const z = require('zod'), app = require('express')()
const schema = z.object({{ {", ".join(f"{key}: z.number()" for key in keys)}, order: z.string() }})
app.get('/', (req, res) => {{
  const q = schema.parse(req.query)
  db.query(`select {" ".join(f"${{q.{key}}}" for key in keys)}` + ` order by ${{q.order.trim()}}`)
}})"""
    [lead] = (await analysed(tmp_path, {"app.js": route})).leads
    assert (lead.cwe, lead.input.name) == (89, "order")
