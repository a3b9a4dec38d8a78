"""The stages of `kexp tune`, in their order."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from kexp.core import events
from kexp.core.stats import UNMEASURED_STARTS
from kexp.engines.plan import TableRequirement, Used
from kexp.report.folder import write_batch
from kexp.report.model import Block, Heading, Note, encode
from kexp.results.batch import BatchKind, BatchResult, claimed
from kexp.results.export import Exportable, export
from kexp.tracking.tracker import track
from kexp.tuning import report, script, verify
from kexp.tuning.levers import Move, find_moves
from kexp.tuning.request import TuneRequest
from kexp.tuning.search import Budget, Found, search
from kexp.tuning.stages import TunedTable, keep_hidden_tables, show, tune_tables, with_jobs
from kexp.tuning.verify import ALONE, FORCED, TUNED, UNTUNED, Verification


def tune(request: TuneRequest) -> BatchResult:
    """Returns the jobs that it ran, of which a plan has none."""
    with request.environment():
        return _tune(request)


def _tune(request: TuneRequest) -> BatchResult:
    result = BatchResult(request.folder.absolute(), BatchKind.TUNE, {})
    requirements = request.requirements
    if request.as_json:
        events.result(json.dumps(report.plan_json(request, requirements), indent=2))
        return result
    budget, possible = Budget(request.budget_s), find_moves(request)
    moves = [move for move in possible if request.lossy or not move.lossy]
    hint = list(report.lossy_hint([move for move in possible if move not in moves]))
    planned = show([*report.plan(request, requirements, moves), *hint])
    tunable = [one for one in requirements if one.experiment]
    is_dry_run = request.overrides.is_set_to("dry_run", True)
    if request.is_own_command and not (tunable or moves or request.only_plan or is_dry_run):
        events.result(f"{script.write_script(request.to, request.line, ())} is your own command.")
    if request.only_plan or not (tunable or moves):
        return result
    if request.races:
        verify.require_server(request, tunable)
    events.result("")

    stages, found, details = list[BatchResult](), Found(), list[Block]()
    if moves:
        stage, found = search(request, moves, tunable, budget.for_search(bool(tunable)))
        stages.append(stage)
        details += [Heading("The levers"), *show(report.searched(found))]
    changed, tables = request.with_edits([move.edit for move in found.chosen]), list[TunedTable]()
    alone = _tables_to_fall_back_on(tunable, found) if changed.model_block == request.model_block else []
    if found.chosen:  # other flags may read other tables
        tunable = [one for one in changed.requirements if one.experiment]
    wanted = [*tunable, *(one for one in alone if one.files.keys() - _files(tunable))]
    if wanted and not found.failure:
        stage, tables = tune_tables(changed, wanted, budget.for_tables(found) if request.is_own_command else None)
        stages.append(stage)
    if is_dry_run:
        return reduce(with_jobs, stages, result)
    if written := [table.requirement for table in tables if table.runs]:
        details += _export(changed, tables, tunable)
    tuned, alone = [one for one in written if one in tunable], alone if _files(alone) <= _files(written) else []
    findings, verification = list[Block](), None
    if request.races and (tuned or found.chosen):
        timing = budget.for_race(found, bool(written)) if moves else {}
        stage, verification = verify.verify(request, found.chosen, tuned, alone, timing)
        stages.append(stage)
        events.result("")
        findings += show(report.verdict(verification, bool(found.chosen)))
        events.result("")
    if found.failure:
        findings += show([Note.alert(found.failure)])
    if tuned or request.is_own_command:
        chosen, tuned = ((), alone) if verification and verification.winner == ALONE else (found.chosen, tuned)
        findings += show([*hint, *_answer(request, chosen, tuned, tables, verification)])

    findings += [*details, Heading("The plan"), *planned]  # a page opens with the verdict
    result = replace(reduce(with_jobs, stages, result), findings=encode(findings))
    with claimed(request.folder, BatchKind.TUNE):
        result.write()
        write_batch(result)
        if stages[0].is_tracked and result.runs:
            track(request.folder)
    return result


def _tables_to_fall_back_on(today: Sequence[TableRequirement], found: Found) -> list[TableRequirement]:
    """Returns the tables that today's command reads, if the moves won so narrowly that they may lose the race."""
    is_narrow = found.chosen and found.gain < UNMEASURED_STARTS
    return [one for one in today if is_narrow and one.usage.used is Used.YES]


def _files(requirements: Sequence[TableRequirement]) -> set[str]:
    return {name for one in requirements for name in one.files}


def _export(request: TuneRequest, tables: Sequence[TunedTable], own: Sequence[TableRequirement]) -> list[Block]:
    """Writes the tables to the folder, and returns their part of the report, which is about those in `own`."""
    tuned = [table for table in tables if table.runs]
    events.result("")
    estimated = [table for table in tables if table.requirement in own] or tables
    blocks = [Heading("The tables"), *show(report.estimate(request, estimated))]
    if kept := keep_hidden_tables(request.to, [table.requirement for table in tuned]):
        cause = f"{request.to} takes the place of the folder that the server reads today"
        blocks += show([Note(f"{cause}, so it also gets {len(kept)} of that folder's tables.")])
    sources = [Exportable.of(run) for table in tuned for run in table.runs]
    events.result("\n".join(["", *export(sources, request.engine, request.to, with_advice=False), ""]))
    return blocks


def _answer(
    request: TuneRequest,
    moves: Sequence[Move],
    tuned: Sequence[TableRequirement],
    tables: Sequence[TunedTable],
    verification: Verification | None,
) -> Iterator[Block]:
    """Decides which flags and tables the server gets, and says how to start it. A user's command gets a script."""
    winner = verification.winner if verification else None
    yield from report.other_backends(() if winner == FORCED else tuned, was_raced=bool(verification))
    used = [one for one in tuned if winner == FORCED or one.usage.used is Used.YES]
    if verification and verification.has_lost(TUNED) and not winner:
        used = []
        yield Note.alert("The server was slower with the folder, so do not use it.")
    elif unsafe := [one.layers for one, runs in tables if not runs and one.adapts_experts]:
        used, cause = [], f"There is no table for {unsafe[0]}, whose tiles any folder changes."
        winner = winner if winner == UNTUNED else None
        yield Note.alert(f"{cause} Do not use this one until there is.")
    elif request.is_own_command and winner in (None, UNTUNED):
        used = []
    edits = [*(move.edit for move in moves if winner), *script.table_edits(used, request.to.absolute())]
    path = script.write_script(request.to, request.line, edits) if request.is_own_command else None
    yield from report.how_to_start(request, used, edits, path)
