"""Credentials in text. Every quantifier is bounded, so a line of any length takes linear time."""

import re
from collections.abc import Iterator, Sequence

from vulnhunt.method.target.survey import Secret, TargetFile
from vulnhunt.source.parsing import Parsed
from vulnhunt.source.text import split_lines

# kind: (texts one of which it holds, its shape)
_SHAPES = {
    "aws_access_key": (("AKIA", "ASIA"), r"A[KS]IA[A-Z2-7]{16}"),
    "github_token": (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "_pat_"), r"gh[pousr]_\w{36,255}|github_pat_\w{60,255}"),
    "gitlab_token": (("glpat-",), r"glpat-[\w-]{20,100}"),
    "slack_token": (("xox",), r"xox[abeprs]-\d[\w-]{20,200}"),
    "slack_webhook": (("hooks.slack",), r"(?<=hooks\.slack\.com/services/)T\w{8,12}/B\w{8,12}/\w{20,50}"),
    "stripe_key": (("k_live_", "whsec_"), r"(?:[sr]k_live|whsec)_[A-Za-z0-9]{20,200}"),
    "google_key": (("AIza", "GOCSPX-"), r"AIza[\w-]{35}|GOCSPX-[\w-]{28}"),
    "model_api_key": (("sk-",), r"sk-(?:(?:ant|proj|svcacct|or)-[\w-]{40,250}|[A-Za-z0-9]{48})"),
    "sendgrid_key": (("SG.",), r"SG\.[\w-]{22}\.[\w-]{43}"),
    "registry_token": (("npm_", "pypi-", "hf_"), r"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,500}|hf_[A-Za-z0-9]{34}"),
    "json_web_token": (("eyJ",), r"eyJ[\w-]{10,500}\.eyJ[\w-]{10,2000}\.[\w-]{20,1000}"),
}
_TOKENS = [(kind, marks, re.compile(rf"(?<![\w-])(?:{shape})(?![\w-])")) for kind, (marks, shape) in _SHAPES.items()]
_KEY_START = re.compile(r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----")
_KEY_BODY = re.compile(r"(?<!\\)[A-Za-z0-9+/]{40,}={0,2}")
_KEY_TAIL = re.compile(r"(?<![\\\w+/])[A-Za-z0-9+/]{8,}={0,2}(?![\w:-])")
_URL = re.compile(r"""://[^\s:/@'"]{0,100}:(?P<value>[^\s/'"]{3,200})@(?P<host>[\w.\[$%{<-]{1,200})""")

_NAME_MARKS = ("pass", "pwd", "secret", "key", "token", "credential", "authorization")
_NAME_END = re.compile(
    rb"(?:pass(?:word|wd|phrase)?|pwd|secret|key(?:_base)?|token|credentials?|authorization)\d?(?![\w.-])"
)
_NAME_BACKWARDS = re.compile(r"[\w.-]{1,80}")
_LITERAL = (
    r"""[bBrRuU@]?(?P<quote>["'`])(?P<value>(?:(?!(?P=quote))[^\\]|\\.){3,500}+)(?P=quote)"""
    r"(?!\s?[+%]|\.(?:format|join))"
)
_SIGNING = re.compile(
    rf"(?i:jwt)\.(?:encode|decode|sign|verify)\((?:\{{[^{{}}]{{0,300}}\}}|[^,{{}}]{{1,100}}), ?(?:key=)?{_LITERAL}"
)
_TYPE = r"(?:: ?[\w\[\]|]{1,30}| string)?"
# What stands before the name, and what after it. A default is the credential wherever its variable is not set.
_FORMS = [
    (re.compile(before), re.compile(after))
    for before, after in (
        (
            r"""(?<!\? ["'])(?<!\?["'])(?<!\? )\Z""",
            rf"""["']?\]?{_TYPE} {{0,40}}(?:={{1,3}}|!==?|:=?|=>) {{0,40}}(?:\[\]byte\()?{_LITERAL}""",
        ),
        (
            r"""(?i:env|environ\.get|config|setdefault|define|env\.\w{1,5})\(["']\Z""",
            rf"""["'], ?(?:default=)?{_LITERAL}""",
        ),
        (r"", rf"""["']?[\])]? ?(?:\|\||\?\?| or ) ?{_LITERAL}"""),
        (r"#define \Z", rf"\s{{1,40}}{_LITERAL}"),
        (r"<\Z", r">(?P<value>[^<>\s]{3,500}+)</"),
    )
]
_BARE_FORM = (
    re.compile(r"^[\s-]*(?:export |ENV |ARG )?\Z"),
    re.compile(r""" ?[=:] {0,8}(?P<value>[^\s"'`|>&*!\[(#]\S{2,499}+)\s{0,40}(?:#|$)"""),
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME_KINDS = (
    (
        "password",
        re.compile(r"(password|passwd|passphrase|(^|_)pwd|(^|_)(db|admin|user|smtp|mail|root|ftp|sql)_pass)$"),
    ),
    (
        "secret_key",
        re.compile(r"(secret|secret_?([a-z]+_)?key(_base)?|(signing|encryption|jwt|hmac|crypto|aes|master)_?key)$"),
    ),
    (
        "api_key",
        re.compile(r"(token|credentials?|authorization|(api|access|auth|private|app|client|license)_?key|^key)$"),
    ),
)
_NOT_A_HOLDER = re.compile(
    r"^(is|has|no|use|show|hide|forgot|reset|change|confirm|invalid|wrong|missing)_|public|csrf|hash"
)
_STAND_IN = re.compile(
    r"(?i)example|placeholder|your[ _-]?\w|dummy|sample|redacted|replace|insert|fake|todo|xxxx|\*\*\*|\.\.\."
    r"|[_ -]here\b|change[ _-]?(me|this|it)"
    r"|^(123|none|null|nil|true|false|undefined|string|str|required|optional|hidden|unset|empty)$"
)
_TEMPLATE = re.compile(
    r"\$\{|\$\(|\{\{|\{%|<%|#\{|%\(\w+\)|^%\w*%?$|^\$[A-Za-z_]\w*$|\{[\w.\[\]'\"]*\}|^<.*>$|^\[.*\]$|^__\w+__$|^@\w+@$"
)
_PLAIN_REFERENCE = re.compile(
    r"\$\{\w+[}:.]|\{\{ ?\w+[ .}]|\$\(\w+ |^(\w+://|\$(2[aby]|argon2\w*|[156])\$|pbkdf2[_:]|ENC\[|/\w+/\w+/)"
)
_REFERENCE = re.compile(
    r"^([.~]{0,2}/[\w.-]+(/|$)|[#.?&][a-z][\w=-]*$|--?[a-z-]+$|\^|\\[bdsw])"
    r"|^[\w/-]+\.(pem|key|json|txt|html|py|js|ya?ml|crt|p12)$|^[A-Za-z_]+([.:][A-Za-z_]+)+$|^[A-Z]+(_[A-Z]+)+$"
)
_SLUG = re.compile(r"([A-Za-z]++\d{0,4}[_./:-]?|\d{1,4}[_./:-])++")
_SELF_DESCRIBING = re.compile(r"(?i)pass(word|wd|phrase)?|pwd|secret|token|key")


def find_secrets(parsed: Parsed) -> tuple[Secret, ...]:
    file, text = parsed.file, parsed.text
    lines = split_lines(text)
    tokens = [(kind, shape) for kind, marks, shape in _TOKENS if any(mark in text for mark in marks)]
    found = list(_private_keys(file.path, lines)) if "PRIVATE KEY" in text else []
    key_lines = {secret.line for secret in found}
    marks = [mark for kind, _ in tokens for mark in _SHAPES[kind][0]]
    for number in _lines_holding(text, (*_NAME_MARKS, "://", "jwt.", *marks)):
        line = lines[number - 1]
        if number in key_lines and len(line) < 200:
            continue
        spans = [
            (match.span(), kind, "")
            for kind, shape in tokens
            for match in shape.finditer(line)
            if not _STAND_IN.search(match[0][:40]) and len(set(match[0])) > 10
        ]
        if "://" in line:
            spans += [
                (match.span("value"), "url_password", "") for match in _URL.finditer(line) if _is_url_password(match)
            ]
        spans += [
            (match.span("value"), "secret_key", "")
            for match in _SIGNING.finditer(line)
            if not _is_stand_in(match["value"])
        ]
        for name_end in _NAME_END.finditer(line.encode("ascii", "replace").lower()):  # as long as the line itself
            spans += _assigned(line, name_end.end(), file)
        end = 0
        for (start, stop), kind, name in sorted(spans, key=lambda span: (span[0][0], -span[0][1])):
            if start >= end and not (name and number in key_lines):
                found.append(Secret(path=file.path, line=number, start=start, end=(end := stop), kind=kind, name=name))
    return tuple(sorted(found, key=lambda secret: (secret.line, secret.start)))


def _lines_holding(text: str, marks: Sequence[str]) -> set[int]:
    """Plain searches of the whole text, which are many times quicker than a pattern on each line."""
    folded, numbers = text.encode("ascii", "replace").lower(), set()
    for mark in marks:
        number, start = 1, 0
        while (at := folded.find(mark.lower().encode(), start)) >= 0:
            number += folded.count(b"\n", start, at)
            numbers.add(number)
            if (start := folded.find(b"\n", at)) < 0:
                break
    return numbers


def _private_keys(path: str, lines: Sequence[str]) -> Iterator[Secret]:
    """One secret for each line of a key's body. A header with no body is only code that handles keys."""
    deadline, is_continued = 0, False
    for number, line in enumerate(lines, 1):
        start = 0
        if header := _KEY_START.search(line):
            deadline, is_continued, start = number + 5, False, header.end()
        if number > deadline:
            continue
        footer = line.rfind("-----END", start)
        end = footer if footer >= 0 else len(line)
        if body := (_KEY_TAIL if is_continued else _KEY_BODY).search(line, start, end):
            stop = len(line[:end].removesuffix("\\n").rstrip()) if header and footer >= 0 else body.end()
            yield Secret(
                path=path, line=number, start=body.start(), end=stop, kind="private_key", continued=is_continued
            )
            deadline, is_continued = number + 2, True
        if footer >= 0:
            deadline = 0


def _is_url_password(match: re.Match[str]) -> bool:
    value = match["value"]
    if _STAND_IN.search(value) or _TEMPLATE.search(value) or re.fullmatch(r"\d{1,5}|%s|bar|(my)?pw", value):
        return False
    return not re.fullmatch(r"(?i)(my|db)?_?(pass(word|wd)?|pwd|secret|token)", value)


def _assigned(line: str, name_end: int, file: TargetFile) -> Iterator[tuple[tuple[int, int], str, str]]:
    is_bare = file.language == "bash" or (file.purpose == "config" and file.language not in ("hcl", "json", "nix"))
    for before, after in (*_FORMS, _BARE_FORM) if is_bare else _FORMS:
        match = after.match(line, name_end)
        if not match or not (backwards := _NAME_BACKWARDS.match(line[max(name_end - 80, 0) : name_end][::-1])):
            continue
        spelt, name_start = backwards[0][::-1], name_end - backwards.end()
        name, own_name = ("_".join(_WORDS.findall(each)).lower() for each in (spelt, spelt.rpartition(".")[2]))
        kind = next((kind for kind, shape in _NAME_KINDS if shape.search(name) or shape.search(own_name)), "")
        if not kind or _NOT_A_HOLDER.search(own_name) or not before.search(line[max(name_start - 60, 0) : name_start]):
            continue
        start, end = match.span("value")
        if scheme := re.match("(Bearer|Basic|Token|token) ", match["value"]):
            start += scheme.end()
        if _is_credential(line[start:end], kind, name, file):
            yield (start, end), kind, spelt
            return


def _is_stand_in(value: str) -> bool:
    if _STAND_IN.search(value):
        return True
    if len(value) >= 32 and len(set(value)) >= 22 and re.search(r"\d", value) and " " not in value:
        return bool(_PLAIN_REFERENCE.search(value))  # in a long random key, weaker signs turn up by chance
    return value[0] in ",;)}]+" or any(sign.search(value) for sign in (_PLAIN_REFERENCE, _TEMPLATE, _REFERENCE))


def _is_credential(value: str, kind: str, name: str, file: TargetFile) -> bool:
    if len(value) < 3 or value != value.strip() or not value.isascii() or _is_stand_in(value):
        return False
    has_digit = any(c.isdigit() for c in value)
    is_mixed = has_digit and any(c.isalpha() for c in value) and " " not in value
    if kind == "api_key":
        if not is_mixed or len(value) < 16 or len(set(value)) < 8:
            return False
        is_slug = _SLUG.fullmatch(value) and len(re.findall(r"[a-z]{4,}", value)) > 1
        if name.rpartition("_")[2] == "key" and not re.search(
            r"(api|access|auth|private|app|client|license)_?key$", name
        ):
            return not is_slug and file.purpose == "code" and bool(re.fullmatch(r"[A-Za-z0-9][\w+/=-]*", value))
        return not is_slug or "api" in name
    if "".join(_WORDS.findall(value)).lower() == name.replace("_", "") and not has_digit:
        return kind == "secret_key" and value in ("secret", "secretkey") and name != "secret"
    if file.purpose not in ("code", "config"):  # where plain words are labels, translations and test data
        return is_mixed and len(value) >= 6
    if kind == "secret_key":
        return value.count(" ") < 2 or (name.endswith("key") and not value.endswith((".", ":", "!", "?")))
    is_label = not has_digit and value != "secret" and _SELF_DESCRIBING.search(value)
    return " " not in value and len(value) >= 4 and len(set(value)) > 1 and not is_label
