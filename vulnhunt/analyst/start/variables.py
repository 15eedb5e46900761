"""Values for the variables that an application insists on. None of them switches a control off."""

import re
from collections.abc import Mapping

from vulnhunt.analyst.start.scanning import NODE, PYTHON, scan
from vulnhunt.method.target.masking import Masker
from vulnhunt.source.interface import Source

DATA = "/scratch/data"
SECRET = "dummy-0f3b9c7e5a1d4f68b2c0e9d7a5f31c84-Only4Trials"
_KEY = "ZHVtbXkta2V5LW9ubHktZm9yLXRoZS1zYW5kYm94ISE="  # 32 bytes, as Fernet wants
_EXAMPLE = re.compile(r"\.?env([._-][\w.]+)?|[\w.-]+\.env(\.\w+)?|dockerfile.*|.*compose.*\.ya?ml", re.IGNORECASE)
_ASSIGNED = re.compile(r"\s*(?:- |export |ENV )?\s*[\"']?([A-Z][A-Z0-9_]+)\s*[=: ]\s*(\S.*?)\s*(?: #.*)?")
_DEFAULT = r"""(?:getenv|environ\.get|\benv(?:\.\w+)?|\bconfig)\(\s*["'](\w+)["'],\s*(?:default=)?["']([^"'\n]+)["']"""
_NODE_DEFAULT = r"""process\.env\.(\w+)\s*(?:\|\||\?\?)\s*["']([^"'\n]+)["']"""
_NO_DEFAULT = r"""(?a)(?:os\.environ\[|\benv(?:\.\w+)?\(|\bconfig\()["']([A-Z]\w*)["'][\])](?!\s*=[^=])"""
_EXAMPLES_MAX = 40

_IS_SECRET = r"SECRET|PASS(WORD|WD|PHRASE)?$|PWD|TOKEN$|KEY$|SALT|PEPPER"
_LOOSENS = (
    r"DEBUG|DISABLE|SKIP|INSECURE|UNSAFE|BYPASS|(^|_)(NO|DEV|TEST|TESTING|DEMO|MOCK|FAKE|TRUST|ALLOW|PUBLIC)(_|$)"
)
_MAY_GUARD = r"AUTH|CSRF|CORS|SECUR|VERIF|VALIDAT|REQUIRE|ENFORCE|ENABLE|PROTECT|PERMISSION|SANITI|ESCAP|STRICT|SAFE|CHECK|LOGIN|MODE|POLICY|SANDBOX|(^|_)(USE|ROLE|ACL|ADMINS?|LIMIT|FILTER)(_|$)"  # noqa: E501  # fmt: skip
_IS_PLAIN = r"(URL|URI|HOST|PORT|_ID|NAME|USER|MAIL|DOMAIN|DIR|PATH|ALGORITHM|MINUTES|SECONDS)$"
_DATABASE = r"(^|_)(DB|DATABASE|POSTGRES(QL)?|SQL\w*)(_|$)|^PG"

# The first whose pattern is in the name. These come before the repository's examples, which name other hosts.
_FIXED = (
    (r"ALLOWED_HOSTS", "localhost"),
    (r"(^|_)(ENV|ENVIRONMENT|STAGE)$", "production"),
    (r"(REDIS|BROKER|CACHE).*UR[LI]", "redis://127.0.0.1:6379/0"),
    (r"(ENCRYPT|FERNET).*KEY", _KEY),
    (_IS_SECRET, SECRET),
    (r"(HOST(NAME)?|SERVER)$", "127.0.0.1"),
    (r"REDIS.*PORT$", "6379"),
    (rf"({_DATABASE}).*PORT$", "5432"),
    (rf"({_DATABASE}).*(USER(NAME)?|NAME|DB|DATABASE)$", "postgres"),
)
_GUESSED = (
    (r"MAIL$|SUPERUSER$|SENDER$|FROM$", "installer@example.com"),
    (r"UR[LI]$|ORIGINS?$|ENDPOINT$", "http://localhost:8000"),
    (r"(DIR|DIRECTORY|FOLDER|ROOT)$", DATA),
    (r"(PATH|FILE)$", f"{DATA}/file"),
    (r"PORT$", "8000"),
    (r"ALGORITHM$", "HS256"),
    (r"(MINUTES|SECONDS|HOURS|DAYS|TIMEOUT|SIZE|COUNT|MAX|TTL|AGE|_ID)$", "60"),
    (r"ZONE$|^TZ$", "UTC"),
    (r"", "dummy"),
)


async def examples_in(source: Source, masker: Masker) -> dict[str, str]:
    """The values that the repository shows: in example environments and deployment files, else as defaults."""
    found: dict[str, str] = {}
    paths = sorted((each for each in source.files if _EXAMPLE.fullmatch(each.rpartition("/")[2])), key=len)
    for path in paths[:_EXAMPLES_MAX]:
        for line in (await source.lines(path))[:1000]:
            if assigned := _ASSIGNED.fullmatch(line[:500]):
                found.setdefault(assigned[1], re.sub(r"\$\{\w+:?-(.*?)\}", r"\1", assigned[2]).strip("\"'"))
    for pattern, endings in ((_DEFAULT, PYTHON), (_NODE_DEFAULT, NODE)):
        for _, default in await scan(source, pattern, endings):
            found.setdefault(default[1], default[2])
    return {name: value for name, value in found.items() if value.isprintable() and masker.text(value) == value}


def invented(name: str, examples: Mapping[str, str], *, postgresql: bool) -> str | None:
    """None if the variable may govern a control, so that only a person should choose its value."""
    example, name = examples.get(name, ""), name.upper()
    if not re.search(f"{_IS_SECRET}|{_IS_PLAIN}", name):
        if re.search(_LOOSENS, name):
            return ""  # "0" and "false" are true to a program that does not parse them
        if re.search(_MAY_GUARD, name):
            return example if example.lower() in ("1", "true", "yes", "on") else None
    if re.search(_DATABASE, name) and re.search("UR[LI]|DSN", name):
        scheme = example.partition(":")[0]
        if scheme.startswith("postgres") or (postgresql and not scheme.startswith("sqlite")):
            return (
                f"{scheme if scheme.startswith('postgres') else 'postgresql'}://postgres:dummy@127.0.0.1:5432/postgres"
            )
        return f"{scheme if scheme.startswith('sqlite') else 'sqlite'}:///{DATA}/app.db"
    fixed = next((value for pattern, value in _FIXED if re.search(pattern, name)), None)
    if fixed is None and example and "$" not in example:
        return example
    return fixed or next(value for pattern, value in _GUESSED if re.search(pattern, name))


def is_switch(name: str) -> bool:
    """Whether its value may decide if a control is on."""
    name = name.upper()
    governs = re.search(f"{_LOOSENS}|{_MAY_GUARD}|ALLOWED|SETTINGS|CONFIG|(^|_)(ENV|ENVIRONMENT|STAGE)$", name)
    return bool(governs) and not re.search(f"{_IS_SECRET}|{_IS_PLAIN}", name)


async def required_in(source: Source) -> list[str]:
    """The variables that its code reads with no default."""
    return list(dict.fromkeys(read[1] for _, read in await scan(source, _NO_DEFAULT, PYTHON)))[:50]
