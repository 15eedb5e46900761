"""Families of weakness. Models differ on the CWE of one defect, so a fingerprint holds its family instead."""

from vulnhunt.formats.records import Level
from vulnhunt.method.target import classes

# Fingerprints that users have stored depend on this table: a CWE that is here never moves to another family.
_FAMILIES: dict[str, tuple[str, tuple[int, ...]]] = {
    "query": (classes.INJECTION, (89, 90, 91, 564, 643, 652, 943)),
    "command": (classes.INJECTION, (77, 78, 88)),
    "code": (classes.INJECTION, (94, 95, 96, 97, 98, 470, 917, 1336)),
    "markup": (classes.INJECTION, (79, 80, 81, 83, 87, 116)),
    "injection": (classes.INJECTION, (74, 75, 93, 113, 117, 444, 644, 1236, 1321, 1426, 1427)),
    "deserialisation": (classes.RESOURCES, (502,)),
    "xml": (classes.RESOURCES, (611, 776, 827)),
    "path": (classes.RESOURCES, (22, 23, 24, 29, 35, 36, 41, 59, 61, 73, 377, 379, 434, 552)),
    "request": (classes.RESOURCES, (441, 918)),
    "redirect": (classes.RESOURCES, (601,)),
    "exhaustion": (
        classes.RESOURCES,
        (248, 369, 400, 401, 404, 405, 407, 409, 617, 674, 770, 772, 789, 834, 835, 1333),
    ),
    "memory": (classes.RESOURCES, (119, 120, 121, 122, 124, 125, 126, 127, 131, 134, 190, 191, 193, 680, 787, 788)),
    "lifetime": (classes.RESOURCES, (415, 416, 457, 476, 824, 825, 843, 908)),
    "access": (classes.ACCESS_CONTROL, (250, 266, 269, 276, 284, 285, 306, 425, 566, 639, 732, 862, 863, 915)),
    "authentication": (classes.ACCESS_CONTROL, (287, 288, 290, 294, 302, 304, 307, 384, 521, 565, 613, 620, 640, 807)),
    "origin": (classes.ACCESS_CONTROL, (346, 352, 614, 942, 1004, 1021, 1275, 1385)),
    "secret": (classes.CRYPTOGRAPHY, (259, 260, 321, 540, 798, 1392, 1393, 1394)),
    "cryptography": (classes.CRYPTOGRAPHY, (208, 256, 261, 311, 312, 319, 323, 326, 327, 328, 329, 522, 759, 760, 916)),
    "randomness": (classes.CRYPTOGRAPHY, (330, 331, 334, 335, 337, 338, 340)),
    "verification": (classes.CRYPTOGRAPHY, (295, 297, 345, 347, 353, 354, 494, 829)),
    "disclosure": (classes.FEATURE_ABUSE, (200, 201, 203, 204, 209, 212, 213, 359, 497, 524, 532, 538, 548)),
    "debug": (classes.OBVIOUS, (11, 215, 489, 1188)),
    "race": (classes.BUSINESS_LOGIC, (362, 366, 367, 667, 833)),
    "logic": (classes.BUSINESS_LOGIC, (20, 472, 602, 682, 799, 837, 840, 841, 1284)),
}
_BY_CWE = {cwe: name for name, (_, cwes) in _FAMILIES.items() for cwe in cwes}

SECRET = "secret"
OTHER = "other"
UNKNOWN_CWE = 693  # Protection Mechanism Failure: for a record from elsewhere that names none

# For each family, the most that it can do, and how it is usually mended.
_HARM: dict[str, tuple[Level, str]] = {
    "query": ("critical", "Keep the query's text constant, and pass the input as a bound parameter."),
    "command": ("critical", "Run a fixed program with a list of arguments and no shell, and put -- before the input."),
    "code": ("critical", "Parse the input as data, or choose the action from a fixed table. Never evaluate it."),
    "markup": ("high", "Escape the value for the place where it is written, and let the template engine do it."),
    "injection": ("high", "Keep the input apart from the syntax around it: encode it, or check it against a list."),
    "deserialisation": ("critical", "Read outside data with a format that builds no objects, such as JSON."),
    "xml": ("high", "Turn off document types and external entities in the parser."),
    "path": ("critical", "Resolve the path, and refuse it unless it lies within the intended folder."),
    "request": ("high", "Allow only listed hosts, check the resolved address, and follow no redirects."),
    "redirect": ("medium", "Redirect only to a path of this site, or to a listed host."),
    "exhaustion": ("medium", "Bound the size, depth and time that one input can cost, before the work starts."),
    "memory": ("critical", "Check each length and index against its buffer, with arithmetic that cannot overflow."),
    "lifetime": ("critical", "Give the object one owner, and clear or check each reference when it is released."),
    "access": ("critical", "Check on the server that the caller may do this to this very record."),
    "authentication": ("critical", "Take the caller's identity only from a credential that the server has verified."),
    "origin": ("high", "Require a CSRF token or a listed origin, and set SameSite, Secure and HttpOnly on cookies."),
    "secret": ("critical", "Revoke the credential, and read its successor from the environment or a secret store."),
    "cryptography": ("high", "Use a maintained library's default cipher or password hash, and its safe comparison."),
    "randomness": ("high", "Draw the value from the operating system's secure random source."),
    "verification": ("critical", "Verify the signature or certificate against a fixed key, and refuse on failure."),
    "disclosure": ("high", "Send or log only the fields that this reader may see, from an explicit list."),
    "debug": ("critical", "Leave it off by default, and turn it on only from a developer's own settings."),
    "race": ("high", "Make the check and the change one step, with a transaction, a lock or a unique constraint."),
    "logic": ("high", "Enforce the rule on the server, from stored values and not from the request's."),
    OTHER: ("high", "Enforce the missing check at the root cause, and add the hostile input as a test."),
}
# Those that can do less than others of their family.
_LESSER: dict[int, Level] = {
    **dict.fromkeys((117, 209, 532, 614, 1004, 1275), "low"),
    **dict.fromkeys((203, 204, 208, 256, 295, 307, 327, 328, 352, 521, 759, 760, 916, 1021), "medium"),
}
_SETTINGS = (SECRET, "debug", "cryptography", "randomness")


def family_of(cwe: int | None) -> str:
    return _BY_CWE.get(cwe or 0, OTHER)


def kind_of(cwe: int | None) -> str:
    """Its family, or itself if it has none."""
    return _BY_CWE.get(cwe or 0, f"CWE-{cwe}")


def class_of(family: str) -> str:
    """The ordinary attack class under which this family is usually found."""
    return _FAMILIES[family][0] if family in _FAMILIES else classes.WILDCARD


def worst_of(cwe: int | None) -> Level:
    return _LESSER.get(cwe or 0, _HARM[family_of(cwe)][0])


def advice_on(family: str) -> str:
    return _HARM[family][1]


def is_setting(family: str) -> bool:
    """Whether a defect of this family can stand in one line, with no input that flows to it."""
    return family in _SETTINGS
