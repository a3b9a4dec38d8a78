"""The parts of a report that only a serving run has: its noise, each config's figures, and how to start the winner."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from kexp.bench.serving.max_rate import KEPT_UP
from kexp.core import stats
from kexp.core.point import Config, Point, format_pairs
from kexp.core.serving import MAX_RATE, WHOLE, config_id, is_max_rate
from kexp.core.trial import Phase, Status, Trial
from kexp.report.model import Block, Command, Grid, Note
from kexp.results.rows import error_of
from kexp.results.run import Result, Run
from kexp.results.serving import latest_trials, leading_metrics, server_record

FEW_TOKENS = 2000  # with fewer, chance alone more than doubles the limit on logprob_gap
WARNINGS_SHOWN = 5
BUDGETS = {"rounds": "timing.rounds or timing.max_rounds", "seconds": "budget.seconds"}
# What the server really received and returned, each with its format.
WORK = {"requests_per_s": ",.2f", "input_len_mean": ",.0f", "output_len_mean": ",.0f", "cache_hit_rate": ".0%"}
WORK |= {"logprob_gap": ".4f", "token_mismatch": ".2%", "task_score": ".4g", "joules_per_token": ".3g"}


def context(run: Run) -> Iterator[Note]:
    facts = run.provenance
    server = " ".join(filter(None, map(facts.get, ("engine", "engine_version"))))
    subject = " on ".join(filter(None, [facts["model"] or "The server", server]))
    weights = ["random weights"] if facts.get("weights") == "random" else []
    yield Note("; ".join([subject, str(facts["device"]), *weights]))
    yield from _traffic(run)
    yield Note("; ".join([f"objective: {facts['objective']}", *facts["limits"]]))


def winner_cells(run: Run, result: Result) -> dict[str, str]:
    """Returns the leading metrics, with the objective's 99% margin over the rounds."""
    cells = {name: format(result.figures()[name], _style(name)) for name in leading_metrics(run)}
    if (margin := stats.relative_margin(result.winner.samples_us)) is not None:
        cells[run.provenance["objective"]] += f" ±{margin:.1%}"
    return cells


def findings(run: Run) -> Iterator[Note]:
    """Yields how far to trust the run: how its finals ended, what was unsteady, and what the engine warned of."""
    records = _records(run)
    for result in run.results:
        if result.runner_up:
            yield Note(_ending(result, records[result.winner.config]))
            yield from _verdict(run, result, result.runner_up)
            yield from _starts(result)
    yield from answers(run)
    yield from _noise(run)
    yield from _rounds(run, records)
    yield from _prompt_lengths(run)
    yield from _reply_lengths(run)
    warnings = list(dict.fromkeys(text for record in records.values() for text in record.get("warnings", ())))
    yield from (Note(f"The engine warned: {text}") for text in warnings[-WARNINGS_SHOWN:])
    if len(warnings) > WARNINGS_SHOWN:
        yield Note(f"{len(warnings) - WARNINGS_SHOWN} earlier warnings are in servers/*/report.json.")


def answers(run: Run) -> Iterator[Note]:
    """Yields what the check of the servers' answers covered, and what each lossy config changed."""
    checks = {config: record["answers"] for config, record in _records(run).items() if record.get("answers")}
    for cause in dict.fromkeys(check["unchecked"] for check in checks.values() if "unchecked" in check):
        names = [run.values_of(config) for config, check in checks.items() if check.get("unchecked") == cause]
        whose = "The answers" if len(names) == len(checks) else f"The answers of {', '.join(names)}"
        yield Note.alert(f"{whose} were not checked", f", since {cause}.")
    if not (today := next((check for check in checks.values() if check.get("today")), None)):
        return
    lengths = f"up to {today['longest']:,} tokens long, where it takes {today['max_len']:,}"
    yield Note(f"Answers were checked against today's server, on {today['prompts']} prompts, {lengths}.")
    yield Note(f"Against itself, {_distance(today)}. Other rounding would give {today['noise']:.4f}.", depth=1)
    if today["tokens"] < FEW_TOKENS:
        passing = f"A logprob_gap of {today['limit']:.4f} would pass. Raise check.prompts or check.seconds."
        yield Note(f"With {today['tokens']:,} tokens, the check finds only large faults. {passing}", depth=1)
    failed = {trial.config for trial in run.trials if trial.status is Status.WRONG}
    for config, check in checks.items():
        if check.get("lossy") and config not in failed:
            name, knobs = run.values_of(config), " and ".join(check["lossy"])
            effect = "changes the answers" if check["changed"] else "is lossy, but within the noise"
            text = f"{name} {effect}, by {knobs}: {_distance(check)}. Its bound is {check['limit']:.4f}."
            yield Note(text, effect if check["changed"] else "", depth=1)
    shorter = {one: check["longest"] for one, check in checks.items() if 0 < check.get("longest", 0) < today["longest"]}
    for length in dict.fromkeys(shorter.values()):
        names = [run.values_of(config) for config, own in shorter.items() if own == length]
        yield Note(f"{', '.join(names)} took only the prompts of up to {length:,} tokens.", depth=1)


def details(run: Run) -> Iterator[Block]:
    yield _all_configs(run)
    if {"rate", "speed"} & run.manifest.axes.keys() and run.provenance["objective"] != MAX_RATE:
        yield _highest_rates(run)
    if "stage" in run.provenance:  # `kexp tune` raced it with test weights and limits, and gives the real line itself
        return
    for config in dict.fromkeys(result.winner.config for result in run.results):
        if command := server_record(run, config).get("command"):
            cases = "; ".join(format_pairs(result.row.case) for result in run.results if result.winner.config == config)
            yield Command(f"To start the winner at {cases}:" if cases else "To start the winner:", command)


def _records(run: Run) -> dict[Config, dict[str, Any]]:
    return {config: server_record(run, config) for config in dict.fromkeys(trial.config for trial in run.trials)}


def _style(metric: str) -> str:
    return ",.2f" if metric == MAX_RATE else WORK.get(metric, ",.1f")


def _distance(check: Mapping[str, Any]) -> str:
    return f"{check['token_mismatch']:.2%} of tokens differ, and logprob_gap is {check['logprob_gap']:.4f}"


def _traffic(run: Run) -> Iterator[Note]:
    sent = next((record["traffic"] for record in _records(run).values() if "traffic" in record), None)
    if not sent:  # earlier releases did not record it
        return
    what = f"{sent['samples']:,} prompts of {'real text' if sent['real'] else 'synthetic tokens'}"
    if not sent["real"] and run.provenance["settings"].get("file"):
        what = f"{sent['samples']:,} prompts of the file's tokens or lengths"
    if sent["real"] and sent["conversations"]:
        what = f"{sent['samples']:,} real conversations with {sent['turns']:,} requests"
    how = "in the model's chat template" if sent["chat"] else "with no chat template"
    replies = "have exactly the length asked for" if sent["exact"] else "stop by themselves"
    settings = f"; requests set {', '.join(sent['settings'])}" if sent["settings"] else ""
    yield Note(f"Traffic: {what}, {how}; replies {replies}{settings}.")


def _ending(result: Result, record: Mapping[str, Any]) -> str:
    assert result.winner.verdict is not None
    case, ending = result.row.case, result.winner.verdict.ending
    measured = [one for one in record.get("measurements", ()) if one["case"] == dict(case)]
    searched, own = ([one for one in measured if one["phase"] == phase] for phase in (Phase.SEARCH, Phase.FINAL))
    count, how = len(result.winner.samples_us), "from the search"
    if is_max_rate(case) and 0 < len(searched) < count and len(own) < count:
        how = f"{len(searched)} of them from the search"
    elif len(own) >= count:
        how = "in turns" if own[-1].get("in_turns") else "one server after another"
    rounds, finals = f"{count} rounds, {how}", f"The finals at {format_pairs(case)}" if case else "The finals"
    if ending == "clear":
        return f"{finals} were clear after {rounds}."
    if ending == "starts":
        return f"{finals} took {rounds}, and no rival led by more than two starts of one server may differ."
    if ending not in BUDGETS:  # the first release did not record why
        return f"{finals} took {rounds}."
    return f"{finals} were not clear when {BUDGETS[ending]} ended them, after {rounds}."


def _verdict(run: Run, result: Result, rival: Trial) -> Iterator[Note]:
    """Yields the best loser's standing against the winner, with its interval."""
    winner = result.winner
    if not 1 < len(winner.samples_us) == len(rival.samples_us):
        return
    gain, loss = (stats.paired_gain(a.samples_us, b.samples_us) for a, b in ((winner, rival), (rival, winner)))
    noise = stats.server_noise(winner)
    verdict = "a proved loss" if stats.is_proved(loss, noise) else "within the noise"
    if stats.is_proved(gain, noise):
        verdict = "a lead that these finals did not confirm"
    figures = f"{gain.ratio:.2f}x as good as the winner (99% interval: {gain.low:.2f} to {gain.high:.2f})"
    yield Note(f"The best rival, {run.values_of(rival.config)}, was {figures}: {verdict}.", verdict, depth=1)


def _noise(run: Run) -> Iterator[Note]:
    if not run.results:
        return
    if any(len(result.winner.samples_us) >= stats.MIN_SAMPLES for result in run.results):
        yield Note("Noise: ± is the 99% margin over the rounds.")
    else:
        yield Note.alert("The noise is not known", f": an interval takes {stats.MIN_SAMPLES} rounds.")


def _starts(result: Result) -> Iterator[Note]:
    """Yields how far the starts of one server differed, where that bears on the verdict."""
    assert result.winner.verdict is not None
    metrics, margin = result.winner.metrics or Point(), stats.server_noise(result.winner).bias - 1
    must = f"a gain must exceed {margin:.0%} as well as the rounds' margin"
    if "start_spread" in metrics:
        starts = max(own.metrics.get("starts", 0) for own in result.standing.raced.values() if own.metrics)
        yield Note(f"{starts} starts of one server differed by {metrics['start_spread']:.1%}, so {must}.", depth=1)
    elif result.winner.verdict.ending != "clear" or result.winner.config != result.row.incumbent:
        yield Note(f"No server was started twice to see how its starts differ, so {must}.", depth=1)


def _rounds(run: Run, records: Mapping[Config, Mapping[str, Any]]) -> Iterator[Note]:
    causes = [one["cause"] for record in records.values() for one in record.get("left_out", ())]
    if starts := sum(record.get("starts", 0) for record in records.values()):
        left_out = f"{causes.count('warm-up')} to warm up, {causes.count('stall')} stalled"
        yield Note(f"Server starts: {starts}. Rounds left out: {left_out}.")
    for config, record in records.items():
        unsettled = (format_pairs(one["case"]) for one in record.get("measurements", ()) if one.get("settled") is False)
        if loads := dict.fromkeys(unsettled):
            where = " at ".join(filter(None, [run.values_of(config) or "The server", "; ".join(loads)]))
            yield Note.alert(f"{where} never settled", ", so its figures there are unsure.")


def _prompt_lengths(run: Run) -> Iterator[Note]:
    measured = (trial.metrics for trial in run.trials if trial.metrics)
    counted = [metrics["input_len_mean"] for metrics in measured if "input_len_mean" in metrics]
    if counted and (asked := run.provenance["settings"].get("input_len")):
        low, high = (asked, asked) if isinstance(asked, int) else asked
        real = fmean(counted)
        if not WHOLE * low <= real <= high / WHOLE:
            finding = f"The server counted {real:,.0f} tokens in a prompt"
            yield Note.alert(finding, f", where workload.input_len is {asked}.")


def _reply_lengths(run: Run) -> Iterator[Note]:
    """Where replies stop by themselves, yields how many did, and any winner whose replies are shorter than today's."""
    winners = [(result, result.winner.metrics or Point()) for result in run.results]
    if shares := [metrics["stopped_share"] for _, metrics in winners if "stopped_share" in metrics]:
        yield Note(f"{fmean(shares):.0%} of the replies stopped by themselves, and the rest at their limit.")
    for result, metrics in winners:
        today = result.row.incumbent and result.standing.latest.get(result.row.incumbent)
        if shares and today and today.ok and today.metrics:
            share = metrics["output_len_mean"] / today.metrics["output_len_mean"]
            if share < WHOLE:
                finding = f"The replies of {run.values_of(result.winner.config)} were {share:.0%} as long as today's"
                yield Note.alert(finding, ", which flatters its latency and its requests a second.")


def _all_configs(run: Run) -> Grid:
    trials, rows = latest_trials(run), []
    work = {name: style for name, style in WORK.items() if any(name in (trial.metrics or ()) for trial in trials)}
    styles = {name: _style(name) for name in leading_metrics(run)} | work
    for trial in trials:
        metrics = trial.metrics or Point()
        figures = [format(metrics[name], style) if name in metrics else "" for name, style in styles.items()]
        status = str(error_of(trial) if trial.unmet else trial.status)
        if (share := metrics.get("output_share", 1)) < WHOLE:
            status += f", replies cut to {share:.0%}"
        config = [run.values_of(trial.config), config_id(trial.config)]
        rows.append([*map(str, trial.case.values()), *config, *figures, status])
    return Grid([*run.manifest.axes, "config", "server", *styles, "status"], rows)


def _highest_rates(run: Run) -> Grid:
    highest: dict[Config, tuple[float, str]] = {}
    for trial in latest_trials(run):
        highest[trial.config] = max(highest.get(trial.config, (0, "none")), _sustained(trial))
    ranked = sorted(highest.items(), key=lambda item: -item[1][0])
    rows = [[run.values_of(config), text] for config, (_, text) in ranked]
    return Grid(["config", "highest rate sustained within the limits (requests/s)"], rows)


def _sustained(trial: Trial) -> tuple[float, str]:
    """Returns the rate that a trial sustained. For a server that fell behind, that is the rate of its answers."""
    if not trial.is_valid or not trial.metrics:
        return 0, "none"
    achieved = trial.metrics["requests_per_s"]
    offered = trial.case.get("rate") or trial.metrics.get("offered_per_s", achieved)
    # A short round's own rate counts the time in which the server drains, so the share of tokens counts too.
    if achieved >= WHOLE * offered or trial.metrics.get("kept_up_share", 0) >= KEPT_UP:
        return offered, f"{offered:.4g}"
    return achieved, f"{achieved:.3g}, of {offered:.4g} offered"
