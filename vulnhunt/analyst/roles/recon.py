"""The analyst in reconnaissance: what the survey shows, in a few sentences for each topic."""

from collections import Counter
from pathlib import PurePosixPath

from vulnhunt.analyst.interface import Lead
from vulnhunt.analyst.proof.wording import count, cut, listing
from vulnhunt.analyst.roles.critic import SURFACES_MAX, is_audited, surfaces_of
from vulnhunt.analyst.roles.leads import Leads
from vulnhunt.method.contract.assignments import Briefing, Reconnoitre
from vulnhunt.method.contract.submissions import Recon
from vulnhunt.method.target.classes import OF_CODE, OF_CONFIGURATION, OF_ENTRY_POINTS, OF_TEMPLATES
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import Source

_MANIFESTS = {"pyproject.toml", "setup.py", "requirements.txt", "Pipfile", "package.json", "go.mod", "Cargo.toml"}
_DEPLOYMENT = {"Dockerfile", "docker-compose.yml", "compose.yaml", "Procfile", "nginx.conf", "Chart.yaml"}
_KINDS = {"http": "HTTP handler", "message": "message handler", "command": "command", "library": "public function"}
_PLANNED = {"code": OF_CODE, "template": OF_TEMPLATES, "config": OF_CONFIGURATION}
_WORDS_MAX = 240


def reconnoitre(assignment: Reconnoitre, source: Source, briefing: Briefing, leads: Leads) -> Recon:
    match assignment.topic:
        case "product":
            return Recon(summary=_summary(_product(source)))
        case "principals":
            return Recon(summary=_summary(_principals(source)))
        case "surfaces":
            audited = [lead for lead in leads.all if is_audited(lead.root_cause.file, source, briefing)]
            busiest = Counter(lead.trace[0].file for lead in audited).most_common(50)
            audited += [note for note in leads.analysis.notes if is_audited(note.root_cause.file, source, briefing)]
            unplanned = surfaces_of([lead for lead in audited if not _is_planned(lead, source)])
            return Recon(
                summary=_summary(_surfaces(source, leads)),
                valuable=tuple(path for path, _ in busiest),
                surfaces=tuple(unplanned.values())[:SURFACES_MAX],
            )
        case "execution":
            return Recon(summary=_summary(_execution(source, briefing)))
        case "focus":
            return Recon(summary=cut(f"The built-in analyst cannot answer a question about {assignment.path}."))


def _is_planned(lead: Lead, source: Source) -> bool:
    """Whether the first plan is sure to have a unit for it. A quick run hunts nothing that a critic adds."""
    if lead.entry_point and lead.attack_class in OF_ENTRY_POINTS:
        return True
    return lead.attack_class in _PLANNED.get(source.files[lead.root_cause.file].purpose, ())


def _summary(sentences: list[str]) -> str:
    return cut(" ".join(" ".join(sentences).split()[:_WORDS_MAX]), 3000)


def _named(source: Source, names: set[str]) -> list[str]:
    return sorted((path for path in source.files if PurePosixPath(path).name in names), key=len)


def _product(source: Source) -> list[str]:
    files = source.files.values()
    lines: Counter[str] = Counter()
    folders: Counter[str] = Counter()
    for file in files:
        if file.purpose == "code":
            lines[file.language or "other"] += file.lines
            folders[f"{file.path.partition('/')[0]}/" if "/" in file.path else "the top folder"] += file.lines
    sentences = [f"The target has {count(len(files), 'readable file')}."]
    if lines:
        sizes = (f"{count(number, 'line')} of {language}" for language, number in lines.most_common())
        places = listing(name for name, _ in folders.most_common())
        sentences.append(f"Its own code is {listing(sizes)}, in {places}.")
    purposes = Counter(file.purpose for file in files)
    if others := [count(purposes[each], f"{each} file") for each in ("template", "test", "vendored") if purposes[each]]:
        sentences.append(f"Beside that it has {listing(others)}.")
    if frameworks := Counter(each.framework for each in source.survey.entry_points if each.kind != "library"):
        sentences.append(f"Its entry points use {listing(name for name, _ in frameworks.most_common())}.")
    if manifests := _named(source, _MANIFESTS):
        sentences.append(f"Dependencies are declared in {listing(manifests, 3)}.")
    return sentences


def _principals(source: Source) -> list[str]:
    entries = source.survey.entry_points
    remote = [each for each in entries if each.kind in ("http", "message")]
    sentences = []
    if remote:
        guards = Counter(guard for each in remote for guard in each.guards)
        bare = [each for each in remote if not each.guards]
        sentences.append(f"Network clients reach {count(len(remote), 'handler')}.")
        if guards:
            used = listing(f"{name} ({number:,})" for name, number in guards.most_common())
            sentences.append(f"Guards are declared on {len(remote) - len(bare):,}: {used}.")
        if bare:
            sentences.append(f"No guard is declared on {listing(map(_label, bare), 8)}.")
            sentences.append("A check in a handler's body, or in the deployment, is not counted here.")
    if any(each.kind == "command" for each in entries):
        sentences.append("Whoever runs its commands chooses their arguments.")
    if any(each.kind == "library" for each in entries):
        sentences.append("Programs that import it decide what reaches its public functions.")
    return [*sentences, "Roles, and who owns which data, cannot be told from a survey: that takes a model."]


def _label(entry: EntryPoint) -> str:
    return entry.route or entry.symbol


def _surfaces(source: Source, leads: Leads) -> list[str]:
    entries = source.survey.entry_points
    sentences = ["The survey found no entry point, so the source is planned by folder."]
    if entries:
        kinds = Counter(each.kind for each in entries).most_common()
        files = Counter(each.range.path for each in entries).most_common()
        sentences = [
            f"Input arrives through {listing(count(number, _KINDS[kind]) for kind, number in kinds)},",
            f"in {listing(f'{path} ({number:,})' for path, number in files)}.",
        ]
    if sinks := Counter(lead.sink.kind for lead in leads.all if lead.sink):
        reached = listing((f"{kind} ({number:,})" for kind, number in sinks.most_common()), 15)
        sentences.append(f"Before any verification, the rules trace it to sinks of these kinds: {reached}.")
    if leads.skipped:
        sentences.append(f"The rules could not analyse {listing(leads.skipped)}.")
    return sentences


def _execution(source: Source, briefing: Briefing) -> list[str]:
    if toolchain := briefing.toolchain:
        tools = listing((f"{name} {version}" for name, version in toolchain.tools), 8) or "no known tool"
        packages = count(len(toolchain.packages), "package")
        sentences = [f"Target code can run offline in the toolchain {toolchain.name}, with {tools}, and {packages}."]
        if toolchain.left_out:
            sentences.append(f"Not as the target declares them: {listing(toolchain.left_out)}.")
        sentences.append("The built-in analyst reproduces flows in Python only.")
    else:
        sentences = [f"No target code runs in this audit: {cut(briefing.no_sandbox, 400).rstrip('.') or 'no sandbox'}."]
    if deployment := _named(source, _DEPLOYMENT):
        sentences.append(f"Its deployment is described in {listing(deployment, 3)}.")
    return [*sentences, "Only a deployment can tell which proxies, settings and database servers are in use."]
