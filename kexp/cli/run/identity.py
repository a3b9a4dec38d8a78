"""What makes a run the run that it is, and whether a folder already holds it."""

import json
import sys
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import yaml

from kexp.cli.main import warn
from kexp.cli.run.jobs import Job
from kexp.core import layout
from kexp.core.files import write_text
from kexp.core.folder import set_aside
from kexp.core.manifest import Manifest
from kexp.core.point import Point, freeze, point
from kexp.core.roles import Bench
from kexp.core.serving import Workload
from kexp.core.version import __version__
from kexp.search.plan import Plan
from kexp.tables.table import Rule


def new_manifest(plan: Plan, bench: Bench) -> Manifest:
    experiment, space = plan.experiment, plan.problem.space
    kernel = experiment.kernel
    measured: dict[str, object] = {
        **bench.provenance,
        "shapes": experiment.shapes,
        "settings": kernel.settings if kernel else {},
        "strategy": experiment.search.strategy,
        "seed": experiment.seed,
    }
    if serving := experiment.serving:
        limits = serving.objective.limits
        measured |= {
            "settings": _workload_settings(serving.workload),
            "objective": serving.objective.metric,
            "limits": [limit.text for limit in limits],
            "limited": sorted({name for limit in limits for name in limit.names}),
        }
    identity = measured | {
        "space": space.definition(),
        "target": kernel and kernel.target,
        "draws": kernel and kernel.draws,
        **({**kernel.given, **kernel.file_hashes} if kernel else {}),
        "check": [experiment.method.rtol, experiment.method.atol],
    }
    labels = {"kernel": kernel and kernel.name, "model": experiment.model, "sharding": experiment.sharding}
    return Manifest(
        id=uuid.uuid4().hex,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        identity=freeze(json.loads(json.dumps(identity))),
        timer=bench.timer,
        provenance=point({**labels, **experiment.labels, **measured, "kexp": __version__}),
        axes=Point({axis: experiment.lookup.get(axis, Rule.NEAREST) for axis in plan.rows[0].key}),
        knobs=tuple(space.knobs),
        constraints=tuple(constraint.text for constraint in space.constraints),
        context=point(experiment.context),
        default=plan.default,
        rows=tuple(plan.rows),
        selector=space.selector,
    )


def _workload_settings(workload: Workload) -> dict[str, object]:
    spans = {"input_len": workload.input_len, "output_len": workload.output_len}
    lengths = {name: span[0] if span[0] == span[1] else span for name, span in spans.items()}
    own = {"file": workload.file} if workload.file else {**lengths, "shared_prefix": workload.shared_prefix}
    return {**own, "samples": workload.samples}


def adopt(folder: Path, manifest: Manifest, job: Job, is_benchmark: bool) -> Manifest:
    """Go on with the folder's run if it is this one; else set it aside."""
    path = folder / layout.MANIFEST
    old = Manifest.read(path) if path.exists() and not job.fresh else None
    if old and old.identity == manifest.identity and not (is_benchmark and old.finished):
        manifest = replace(manifest, id=old.id, created=old.created)
        print(f"Resuming {folder}", file=sys.stderr)
        if dropped := {row.case for row in old.rows if not row.added} - set(job.experiment.cases):
            warn(
                f"{len(dropped)} earlier cases leave the table. Their trials are kept: name them again to restore them."
            )
    elif sibling := set_aside(folder):
        changed = [key for key in manifest.identity if old and old.identity.get(key) != manifest.identity[key]]
        cause = f"It had another {', '.join(changed)}, so the" if changed else "The"
        print(f"{cause} earlier run has moved to {sibling}", file=sys.stderr)
    manifest.write(path)
    write_text(folder / layout.EXPERIMENT, yaml.safe_dump(dict(job.composed), sort_keys=False, allow_unicode=True))
    return manifest
