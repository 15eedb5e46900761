"""From an order to an admission. All that can be wrong with the input is found here, before anything is started."""

import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from vulnhunt import __version__
from vulnhunt.analyst.analysis import EXAMINING
from vulnhunt.audit.context import masker_of
from vulnhunt.audit.offloading import now
from vulnhunt.formats.project import Project
from vulnhunt.formats.run import Alert, Metadata
from vulnhunt.formats.terms import visible
from vulnhunt.method.planning.alerts import fit_to_store
from vulnhunt.method.state.rows import Spec
from vulnhunt.method.target.classes import Library
from vulnhunt.method.target.patterns import Pattern
from vulnhunt.method.target.survey import Manifest
from vulnhunt.models.specs import describe
from vulnhunt.reports.alerts import SARIF_BYTES_MAX, read_alerts
from vulnhunt.service.access import folder_of
from vulnhunt.service.config import Config, TargetSettings
from vulnhunt.service.estimates import outlook_of
from vulnhunt.service.history import history_of
from vulnhunt.service.orders import Order, Terms, domain_of, scope_of
from vulnhunt.service.places import refuse_inside
from vulnhunt.service.projects import exclusions, read_project
from vulnhunt.service.unchanged import digest_of
from vulnhunt.source import version
from vulnhunt.source.access import Reader, read_bytes
from vulnhunt.source.git import Repository
from vulnhunt.source.identity import identify
from vulnhunt.source.integrity import sync_snapshot
from vulnhunt.source.reader import open_source
from vulnhunt.source.skipped import may_be_application
from vulnhunt.source.snapshot import take_snapshot
from vulnhunt.source.urls import is_git_url, without_credentials
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileReader
from vulnhunt.store.rows import Admission

_TOO_NEW = "The project file {} is not in the base of the diff, so it does not count until the change is merged."


class _Known(NamedTuple):
    """What the operator says of a target."""

    target: str
    repo: str
    settings: TargetSettings
    project_name: str | None
    project: Project | None


def new_run_id() -> str:
    return f"{now()[:19].replace('-', '').replace(':', '').replace('T', '-')}-{secrets.token_hex(3)}"


@dataclass
class Intake:
    config: Config
    library: Library
    home: Home
    model_url: str | None
    files: FileReader

    async def admit(
        self, order: Order, run_id: str, folder: Path, user: str, reader: Reader | None = None
    ) -> Admission:
        """Takes the snapshot into `folder`."""
        terms = Terms(order, self.config, self.model_url)
        domain_of(order, self.library)
        await refuse_inside(order.target, self.home.root, "The state folder (VULNHUNT_HOME)")
        for pattern in order.exclude:
            Pattern(pattern)
        known: list[_Known] = []

        def learn(manifest: Manifest, repository: Repository | None) -> None:
            known.append(self._known(order, manifest, folder / "tree", repository, reader))

        manifest = await take_snapshot(
            order.target, folder, ref=order.ref, diff=order.diff, reader=reader, exclude=(self.home.root,), then=learn
        )
        await anyio.to_thread.run_sync(sync_snapshot, folder)
        alerts = await _alerts(order, folder, reader)
        admission = await anyio.to_thread.run_sync(
            self._admission, order, run_id, user, reader, manifest, alerts, known[0]
        )
        return await self._with_automatic_budget(admission, folder) if terms.is_automatic else admission

    async def _with_automatic_budget(self, admission: Admission, snapshot: Path) -> Admission:
        outlook = await outlook_of(admission, snapshot, self.config, self.library)
        budget, metadata = outlook.automatic_budget, admission.metadata
        notice = f"--budget auto sets the budget to {budget}. Hunters in the plan: {len(outlook.packs)}."
        metadata = replace(metadata, budget=budget, notices=(*metadata.notices, notice))
        return replace(admission, spec=replace(admission.spec, budget=budget), metadata=metadata)

    def _known(
        self, order: Order, manifest: Manifest, tree: Path, repository: Repository | None, reader: Reader | None
    ) -> _Known:
        target = without_credentials(order.target) if is_git_url(order.target) else os.path.realpath(order.target)
        repo = identify(order.target, manifest.source_ref.remote, order.repo_id)
        settings = self.config.targets.get(repo) or self.config.targets.get(target) or TargetSettings()
        name, project = order.project or settings.project, None
        if name:
            # A file on this machine that the configuration names is the operator's, whoever asks for the audit.
            as_user = reader if order.project or not os.path.isabs(name) else None
            project = read_project(name, order.target, manifest, tree, repository, as_user)
        return _Known(target, repo, settings, name, project)

    def _admission(
        self,
        order: Order,
        run_id: str,
        user: str,
        reader: Reader | None,
        manifest: Manifest,
        alerts: Iterable[Alert],
        known: _Known,
    ) -> Admission:
        config, terms = self.config, Terms(order, self.config, self.model_url)
        target, repo, project = known.target, known.repo, known.project or Project()
        excluded = exclusions(order.exclude, project, manifest)
        too_new = [_TOO_NEW.format(visible(known.project_name))] if known.project_name and not known.project else []
        repo_folder = folder_of(repo, user, reader, config, self.files)
        history, unread = history_of(self.files, repo_folder, order.prior, manifest, reader)
        spec = Spec(
            target=visible(target),
            repo=visible(repo),
            profile=order.profile or config.profile,
            budget=terms.budget,
            max_cost_microusd=None if terms.max_cost is None else round(terms.max_cost * 1_000_000),
            waves_max=order.waves or config.waves,
            scope=scope_of(order, manifest),
            exclude=tuple(each.pattern for each in excluded),
            domain=domain_of(order, self.library),
            diff=order.diff,
            model=describe(terms.model),
            verifier_model=describe(terms.verifier_model),
            toolchain=order.toolchain,
            no_sandbox="--no-sandbox was given." if order.no_sandbox else "",
            start=project.start,
            facts=tuple((project.facts | known.settings.facts).items()),
            alerts=tuple(alerts),
        )
        files = [file for file in manifest.files if file.sha256 or may_be_application(file)]
        source = (files, manifest.diff, manifest.source_ref.prefix)
        settings = (spec, project, order.confirmed_only, order.prior, terms.is_automatic, self.library, config.agents)
        metadata = Metadata(
            inputs=digest_of(source, settings, terms.model, terms.verifier_model, __version__, version.AT_START),
            vulnhunt_version=__version__,
            run_id=run_id,
            repo=spec.repo,
            target=spec.target,
            source_ref=manifest.source_ref,
            profile=spec.profile,
            scope_paths=spec.scope,
            domain=spec.domain,
            diff=spec.diff,
            ref=order.ref and visible(order.ref),
            project=visible(known.project_name) if known.project_name and known.project else None,
            project_triage=project.triage,
            excluded=excluded,
            confirmed_only=order.confirmed_only,
            budget=spec.budget,
            max_cost_usd=terms.max_cost,
            model=spec.model,
            verifier_model=spec.verifier_model,
            operator_class_files=tuple(path.name for path in config.class_files),
            operator_facts=spec.facts,
            prior_run_paths=history.paths,
            started_at=now(),
            notices=(*terms.notices, *too_new, *unread),
        )
        return Admission(
            metadata=metadata,
            spec=spec,
            user=user,
            repo_folder=repo_folder,
            model=Raw(encode(terms.model)),
            verifier_model=Raw(encode(terms.verifier_model)),
            history=history,
            idempotency_key=order.idempotency_key,
            order_digest=order.digest,
            lines=sum(file.lines for file in manifest.files),
        )


async def _alerts(order: Order, snapshot: Path, reader: Reader | None) -> Iterable[Alert]:
    if not order.leads:
        return ()
    source = await open_source(snapshot, EXAMINING)

    def read(name: str) -> tuple[Alert, ...]:
        return read_alerts(read_bytes(Path(name), "--leads", SARIF_BYTES_MAX, reader), name, source.files, order.target)

    alerts = [alert for name in order.leads for alert in await anyio.to_thread.run_sync(read, name)]
    return fit_to_store(alerts, source.files, await masker_of(source))
