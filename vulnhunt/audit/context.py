"""What all the agents of one run have in common. None of it changes, and all of it can be made again."""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.run import Role
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.target.classes import Library
from vulnhunt.method.target.lines import Texts, paths_of
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.masking import Masker
from vulnhunt.models.interface import Model
from vulnhunt.models.specs import resumed
from vulnhunt.source.interface import Source
from vulnhunt.source.mentions import mentions
from vulnhunt.source.reach import reaching
from vulnhunt.store.rows import Admission

VERIFYING: tuple[Role, ...] = ("verifier", "reviewer")
_SCOPE_PATHS_MAX = 200


class Context(Struct, frozen=True):
    admission: Admission
    model: Model | None  # None is the built-in analyst
    verifier_model: Model | None
    source: Source
    planner: Planner
    masker: Masker
    briefing: Briefing

    @property
    def run_id(self) -> str:
        return self.admission.run_id

    def model_of(self, role: Role) -> Model | None:
        return self.verifier_model if role in VERIFYING else self.model


def models_of(admission: Admission, configured: Collection[Model]) -> tuple[Model | None, Model | None]:
    """The one that hunts, and the one that verifies."""
    return resumed(admission.model, configured), resumed(admission.verifier_model, configured)


async def text_of(source: Source, paths: Iterable[str]) -> Texts:
    return {path: await source.lines(path) for path in sorted(set(paths)) if path in source.files}


async def masker_of(source: Source) -> Masker:
    secrets = source.survey.secrets
    return Masker.among(source.files).with_secrets(secrets, await text_of(source, (each.path for each in secrets)))


async def open_context(
    admission: Admission, source: Source, library: Library, configured: Collection[Model]
) -> Context:
    spec, diff, survey = admission.spec, source.manifest.diff, source.survey
    changed = None if diff is None else (*diff.changed, *await mentions(source, diff))
    changed = None if changed is None else (*changed, *reaching(survey, changed), *survey.rebound)
    masker = await masker_of(source)
    # A route is part of its unit's label, and a webhook's is often its token.
    entries = tuple(replace(each, route=masker.text(each.route)) for each in survey.entry_points)
    planner = Planner(spec, Target(source.manifest, replace(survey, entry_points=entries)), library, changed)
    in_diff = (paths_of(planner.scope.ranges()) or (*diff.deleted, *diff.skipped)) if diff else ()
    scope = in_diff if 0 < len(in_diff) <= _SCOPE_PATHS_MAX else spec.scope
    briefing = Briefing(facts=spec.facts, start=spec.start, scope=scope)
    model, verifier_model = models_of(admission, configured)
    return Context(admission, model, verifier_model, source, planner, masker, briefing)
