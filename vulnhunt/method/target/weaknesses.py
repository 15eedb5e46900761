"""Families of weakness. Models differ on the CWE of one defect, so a fingerprint holds its family instead."""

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


def family_of(cwe: int | None) -> str:
    return _BY_CWE.get(cwe or 0, OTHER)


def class_of(family: str) -> str:
    """The ordinary attack class under which this family is usually found."""
    return _FAMILIES[family][0] if family in _FAMILIES else classes.WILDCARD
