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
from kexp.tuning.stages import TunedTable, Wanted, keep_hidden_tables, show, tune_tables, with_jobs
from kexp.tuning.verify import ALONE, FORCED, TUNED, UNTUNED, Verification


def tune(request: TuneRequest) -> BatchResult:
    """Returns the jobs that it ran, of which a plan has none."""
    with request.environment():
        if request.as_json:
            events.result(json.dumps(report.plan_json(request, request.requirements), indent=2))
            return _result(request, [])
        budget, possible = Budget(request.budget_s), find_moves(request)
        moves = [move for move in possible if request.lossy or not move.lossy]
        hint = list(report.lossy_hint([move for move in possible if move not in moves]))
        planned = show([*report.plan(request, request.requirements, moves), *hint])
        if not request.only_plan and (request.tunable or moves):
            return _run_stages(request, budget, moves, hint, planned)
        if request.is_own_command and not (request.only_plan or request.is_dry_run):
            events.result(f"{script.write_script(request.to, request.line, ())} is your own command.")
        return _result(request, [])


def _run_stages(
    request: TuneRequest, budget: Budget, moves: Sequence[Move], hint: Sequence[Block], planned: Sequence[Block]
) -> BatchResult:
    """Searches the levers, tunes the tables that the winner reads, and races the result against today's command."""
    tunable = request.tunable
    if request.races:
        verify.require_server(request, tunable)
    events.result("")

    stages, found, details = list[BatchResult](), Found(), list[Block]()
    if moves:
        stage, found = search(request, moves, tunable, budget.for_search(bool(tunable)))
        stages.append(stage)
        details += [Heading("The levers"), *show(report.searched(found))]
    (changed, plain), tables, alone = _wanted(request, found), list[TunedTable](), list[TunedTable]()
    if (changed.requirements or plain.requirements) and not found.failure:
        seconds = budget.for_tables(found) if request.is_own_command else None
        stage, (tables, alone) = tune_tables([changed, plain], seconds)
        stages.append(stage)
    if request.is_dry_run:
        return _result(request, stages)
    written = [table for table in (*tables, *alone) if table.runs]
    exported = _export(request, written) if written else []
    findings, verification, chosen = list[Block](), None, found.chosen
    if request.races and (_usable(tables) or chosen):
        timing = budget.for_race(found, bool(written)) if moves else {}
        stage, verification = verify.verify(request, chosen, _usable(tables), _usable(alone), timing)
        stages.append(stage)
        events.result("")
        if verification.winner == ALONE:
            chosen, changed, tables = (), plain, alone
    if written:
        details += [Heading("The tables"), *show([*report.estimate(changed.request, tables or alone), *exported])]
        events.result("")
    if verification:
        findings += show(report.verdict(verification, bool(found.chosen)))
        events.result("")
    if found.failure:
        findings += show([Note.alert(found.failure)])
    if written or request.is_own_command:
        findings += show([*hint, *_answer(request, chosen, tables, verification)])

    findings += [*details, Heading("The plan"), *planned]  # a page opens with the verdict
    result = replace(_result(request, stages), findings=encode(findings))
    with claimed(request.folder, BatchKind.TUNE):
        result.write()
        write_batch(result)
        if stages[0].is_tracked and result.runs:
            track(request.folder)
    return result


def _result(request: TuneRequest, stages: Sequence[BatchResult]) -> BatchResult:
    return reduce(with_jobs, stages, BatchResult(request.folder.absolute(), BatchKind.TUNE, {}))


def _wanted(request: TuneRequest, found: Found) -> tuple[Wanted, Wanted]:
    """Returns the tables of the command that won the search, and those of today's if that one won narrowly.

    Such a win may not last through the race, and must not take the gain of the tables with it.
    """
    if not found.chosen:
        return Wanted(request, request.tunable), Wanted(request, [])
    changed = request.with_edits([move.edit for move in found.chosen])
    read = [one for one in request.tunable if one.usage.used is Used.YES]
    # To force Triton where today's command runs it would only undo a move.
    on_triton = {one.layers for one in read}
    own = [one for one in changed.tunable if one.usage.used is Used.YES or one.layers not in on_triton]
    is_narrow = found.gain < UNMEASURED_STARTS
    return Wanted(changed, own), Wanted(request, read if is_narrow else [])


def _export(request: TuneRequest, tables: Sequence[TunedTable]) -> Sequence[Block]:
    """Writes the tables to the folder, and returns what the report must say of it."""
    kept = keep_hidden_tables(request.to, [table.requirement for table in tables])
    sources = {run.folder: Exportable.of(run) for table in tables for run in table.runs}
    events.result("\n".join(["", *export(list(sources.values()), request.engine, request.to, with_advice=False), ""]))
    cause = f"{request.to} takes the place of the folder that the server reads today"
    return [Note(f"{cause}, so it also gets {len(kept)} of that folder's tables.")] if kept else []


def _lacking(tables: Sequence[TunedTable]) -> str | None:
    """Returns the layers, if any, that have no table and must not see a folder without one."""
    return next((one.layers for one, runs in tables if not runs and one.adapts_experts), None)


def _usable(tables: Sequence[TunedTable]) -> list[TableRequirement]:
    return [] if _lacking(tables) else [one for one, runs in tables if runs]


def _answer(
    request: TuneRequest, moves: Sequence[Move], tables: Sequence[TunedTable], verification: Verification | None
) -> Iterator[Block]:
    """Decides which flags and tables the server gets, and says how to start it. A user's command gets a script."""
    tuned, winner = _usable(tables), verification.winner if verification else None
    yield from report.other_backends(() if winner == FORCED else tuned, was_raced=bool(verification))
    used = [one for one in tuned if winner == FORCED or one.usage.used is Used.YES]
    if layers := _lacking(tables):
        cause = f"There is no table for {layers}, whose tiles any folder changes."
        yield Note.alert(f"{cause} Do not use this one until there is.")
    elif verification and verification.has_lost(TUNED) and not (winner or moves):
        used = []
        yield Note.alert("The server was slower with the folder, so do not use it.")
    elif request.is_own_command and winner in (None, UNTUNED):
        used = []
    edits = [*(move.edit for move in moves if winner), *script.table_edits(used, request.to.absolute())]
    path = script.write_script(request.to, request.line, edits) if request.is_own_command else None
    yield from report.how_to_start(request, used, edits, path)
