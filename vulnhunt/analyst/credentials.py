"""Which of the survey's secrets are leads."""

import functools
import re
from base64 import urlsafe_b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress

import orjson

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
      | contrib/ .+\.(?:json|ya?ml)$
      | (?:examples?|samples?)/ | [^/]*[._-](?:example|sample|postman_collection)(?:\.\w+)?$
      | (?:cypress|playwright|jest|vitest)\.config\. | (?:docker-)?compose[._-](?:test|ci|e2e)\w*\.
    )"""
)

_SETS_UP_SERVICES = re.compile(r"(?:^|/)(?:(?:docker-)?compose[\w.-]*\.ya?ml|Vagrantfile|Makefile)$")
_OF_A_DATABASE = re.compile(r"(?i)postgres|pg|mysql|mariadb|mongo|redis|db_|database_")
_PUBLISHES_A_DATABASE = re.compile(r"""^[\s-]*(?:ports: *\[)?['"]?(?:0\.0\.0\.0:)?\d+:(?:5432|3306|27017|6379)\b""")
_NEARBY_HOST = re.compile(r"@(?:[\w-]+|127\.0\.0\.1)(?![\w.-])")
_AN_EXAMPLE = re.compile(r"(?i)\be\.g\.|\bexample:|\bfor example\b")
_NAMES_ITS_PART = re.compile(r"(?i)(?:auth|api|access)?_?(?:pass(?:word)?|token|key)(?:@|$)")
_FOR_TESTS = re.compile(r"(?:^|\.)Test(?:ing)?(?:Config|Settings)\w*$")
_TOKEN_LIFE_S_MAX = 31 * 24 * 3600


def credential_leads(source: Source) -> Iterator[Lead]:
    """One value that a file repeats is one lead. So are credentials that stand together, as in a table."""
    groups: list[list[Secret]] = []
    by_value: dict[tuple[str, str], list[Secret]] = {}
    lines_of = functools.lru_cache(1)(lambda path: read_lines(source.root / path))
    last, group = None, list[Secret]()
    for secret in sorted(source.survey.secrets, key=lambda each: (each.path, each.kind, each.name, each.line)):
        if secret.kind in _BY_NAME and _is_unused_in_production(secret, source):
            continue
        line = lines_of(secret.path)[secret.line - 1]
        value = secret.path, line[secret.start : secret.end]
        if secret.kind in _BY_NAME and _describes_one(secret, line):
            continue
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
            is_note = all(_opens_nothing(each, lines_of(each.path)) for each in group)
            yield rulebook.weaknesses()["secret"].lead(rulebook.SECRETS_RULE, places[0], places, harmless_alone=is_note)


def _is_unused_in_production(secret: Secret, source: Source) -> bool:
    around = (each.name for each in source.symbols(secret.path) if each.range.holds(secret.path, secret.line))
    return bool(_UNUSED_IN_PRODUCTION.search(secret.path)) or any(map(_FOR_TESTS.search, around))


def _describes_one(secret: Secret, line: str) -> bool:
    """It shows how an address is written, or names a setting."""
    value = line[secret.start : secret.end]
    if secret.kind == "url_password":
        return bool(_AN_EXAMPLE.search(line[: secret.start]) or _NAMES_ITS_PART.match(value))
    return secret.name.endswith(".key") and secret.name.startswith(value)


def _opens_nothing(secret: Secret, lines: Sequence[str]) -> bool:
    """A token that soon expired, or the password of a database that is set up here and cannot be reached from afar."""
    line = lines[secret.line - 1]
    if secret.kind == "json_web_token":
        with suppress(ValueError, LookupError, TypeError):
            claims = orjson.loads(urlsafe_b64decode(line[secret.start : secret.end].split(".")[1] + "=="))
            return bool(claims["exp"] - claims["iat"] <= _TOKEN_LIFE_S_MAX)
    if not _SETS_UP_SERVICES.search(secret.path) or any(map(_PUBLISHES_A_DATABASE.match, lines)):
        return False
    if secret.kind == "url_password":
        return bool(_NEARBY_HOST.match(line, secret.end))
    return secret.kind == "password" and "compose" in secret.path and bool(_OF_A_DATABASE.match(secret.name))
