"""Which of the survey's secrets are leads."""

import functools
import re
from collections.abc import Iterator

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.interface import Lead, Place
from vulnhunt.method.target.survey import Secret
from vulnhunt.source.interface import Source
from vulnhunt.source.text import read_lines

_SECRETS_APART_LINES_MAX = 10
# Kinds that are known only by the name before them. A key in a provider's own format is a lead wherever it is.
_BY_NAME = ("password", "secret_key", "url_password")
_UNUSED_IN_PRODUCTION = re.compile(
    r"""(?ix) (?:^|/) (?:
        (?:locales?|i18n|intl|l10n|langs?|languages|translations?|messages)/ .+\.(?:json|ya?ml|properties|po)$
      | \.(?:github/workflows|circleci|devcontainer)/ | (?:\.gitlab-ci|\.travis|appveyor|azure-pipelines)\.yml$
      | (?:examples?|samples?)/ | [^/]*[._-](?:example|sample|postman_collection)(?:\.\w+)?$
      | (?:cypress|playwright|jest|vitest)\.config\. | (?:docker-)?compose[._-](?:test|ci|e2e)\w*\.
    )"""
)


def credential_leads(source: Source) -> Iterator[Lead]:
    """One value that a file repeats is one lead. So are credentials that stand together, as in a table."""
    groups: list[list[Secret]] = []
    by_value: dict[tuple[str, str], list[Secret]] = {}
    lines_of = functools.lru_cache(1)(lambda path: read_lines(source.root / path))
    last, group = None, list[Secret]()
    for secret in sorted(source.survey.secrets, key=lambda each: (each.path, each.kind, each.name, each.line)):
        if secret.kind in _BY_NAME and _UNUSED_IN_PRODUCTION.search(secret.path):
            continue
        value = secret.path, lines_of(secret.path)[secret.line - 1][secret.start : secret.end]
        alike = last and (last.path, last.kind, last.name) == (secret.path, secret.kind, secret.name)
        if not (last and alike and secret.line - last.line <= _SECRETS_APART_LINES_MAX):
            group = by_value.get(value, [])
        if not group:
            groups.append(group)
        group.append(secret)
        by_value.setdefault(value, group)
        last = secret
    for group in groups:
        group.sort(key=lambda each: each.line)
        said = f"A credential ({group[0].kind.replace('_', ' ')}) is written here."
        places = tuple(dict.fromkeys(Place(each.path, each.line, said) for each in group if not each.continued))
        if places:
            yield rulebook.weaknesses()["secret"].lead(rulebook.SECRETS_RULE, places[0], places)
