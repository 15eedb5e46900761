"""Attack classes and the domains that group them."""

from msgspec import Struct

ORDINARY = "ATTACK-CLASSES.md"

INJECTION = f"{ORDINARY}#Injection"
ACCESS_CONTROL = f"{ORDINARY}#Access control"
RESOURCES = f"{ORDINARY}#Resource and file handling"
CRYPTOGRAPHY = f"{ORDINARY}#Cryptography and secrets"
BUSINESS_LOGIC = f"{ORDINARY}#Business logic"
FEATURE_ABUSE = f"{ORDINARY}#Feature abuse and data leakage"
CHAINS = f"{ORDINARY}#Chained vulnerabilities and trust boundaries"
WILDCARD = f"{ORDINARY}#Wildcard"
OBVIOUS = f"{ORDINARY}#Obvious things"

# Which classes the first plan gives to what, likeliest first. Code that has no entry point gets all nine by folder.
OF_ENTRY_POINTS = (INJECTION, ACCESS_CONTROL, RESOURCES, BUSINESS_LOGIC)
OF_CODE = (CRYPTOGRAPHY, OBVIOUS, FEATURE_ABUSE, CHAINS, WILDCARD)
OF_TEMPLATES = (INJECTION, OBVIOUS)
OF_CONFIGURATION = (CRYPTOGRAPHY, OBVIOUS)

COMPANION_BLOCKS = ("Core discipline", "Universal moves", "Validation rules")


class AttackClass(Struct, frozen=True, kw_only=True):
    id: str  # FILE.md#Class name
    text: str
    cwes: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.id.partition("#")[2]


class Domain(Struct, frozen=True, kw_only=True):
    file: str
    applies: str  # when to select it
    blocks: tuple[tuple[str, str], ...]  # (name, text) for each of COMPANION_BLOCKS; none in the ordinary file
    classes: tuple[AttackClass, ...]


class Library(Struct, frozen=True):
    domains: tuple[Domain, ...]  # the ordinary file first

    @property
    def classes(self) -> dict[str, AttackClass]:
        return {each.id: each for domain in self.domains for each in domain.classes}

    @property
    def companions(self) -> dict[str, Domain]:
        return {domain.file: domain for domain in self.domains if domain.file != ORDINARY}

    def find_class(self, name: str) -> AttackClass | None:
        """By its id, or by its name alone in any case."""
        wanted = name.strip().casefold()
        return next(
            (each for each in self.classes.values() if wanted in (each.id.casefold(), each.name.casefold())), None
        )

    def find_domain(self, name: str) -> Domain | None:
        """A companion by its file name, in any case, with or without `.md`."""
        wanted = name.strip().casefold().removesuffix(".md")
        return next((each for file, each in self.companions.items() if file.casefold() == f"{wanted}.md"), None)
