"""Which of the survey's secrets are leads."""

from collections.abc import Iterator

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.interface import Lead, Place
from vulnhunt.method.target.survey import Secret
from vulnhunt.source.interface import Source

_SECRETS_APART_LINES_MAX = 10


def credential_leads(source: Source) -> Iterator[Lead]:
    """Credentials of one kind that stand close together, such as a table of accounts, are one lead."""
    groups: list[list[Secret]] = []
    for secret in sorted(source.survey.secrets, key=lambda each: (each.path, each.kind, each.name, each.line)):
        last = groups[-1][-1] if groups else None
        alike = last and (last.path, last.kind, last.name) == (secret.path, secret.kind, secret.name)
        if last and alike and secret.line - last.line <= _SECRETS_APART_LINES_MAX:
            groups[-1].append(secret)
        else:
            groups.append([secret])
    for group in groups:
        said = f"A credential ({group[0].kind.replace('_', ' ')}) is written here."
        places = tuple(dict.fromkeys(Place(each.path, each.line, said) for each in group if not each.continued))
        if places:
            yield rulebook.weaknesses()["secret"].lead(rulebook.SECRETS_RULE, places[0], places)
