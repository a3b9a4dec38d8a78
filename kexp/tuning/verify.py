"""Races today's server against the changed one, from fresh starts, as an ordinary serving experiment."""

import os
import shutil
from collections.abc import Mapping, Sequence
from glob import escape
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from kexp.core import events, layout
from kexp.core.errors import InputError
from kexp.core.files import read_text
from kexp.core.point import Config
from kexp.core.serving import config_id
from kexp.core.stats import SERVER, Noise, is_proved, paired_gain, server_noise
from kexp.core.trial import Gain, Trial
from kexp.engines import servers, vllm
from kexp.engines.checks import loaded_files
from kexp.engines.plan import TableRequirement, Used
from kexp.engines.registry import ENGINES
from kexp.report.model import Note
from kexp.report.serving import answers
from kexp.results.batch import BatchResult
from kexp.results.run import Run
from kexp.tuning.climb import BEHIND
from kexp.tuning.experiment import TODAY, gpu_sets, serving_experiment, sharing_limits, side_by_side
from kexp.tuning.levers import Move
from kexp.tuning.request import TuneRequest
from kexp.tuning.script import Edit, forcing_edits
from kexp.tuning.stages import run_servers, with_status
from kexp.tuning.stubs import write_overlay

KNOB = "tables"
# The rivals: the new settings, the tables alone, both, and both with Triton forced.
UNTUNED, ALONE, TUNED, FORCED = "untuned", "alone", "tuned", "forced"
LARGEST_BATCH = 16384  # in tokens; no engine's table has a larger key


class Race(NamedTuple):
    """One rival, at one load, against today's server."""

    variant: str
    today: Trial
    rival: Trial
    gain: Gain | None
    """None unless both were in the finals."""
    noise: Noise

    @property
    def ratio(self) -> float:
        return self.gain.ratio if self.gain else self.today.time / self.rival.time

    @property
    def is_won(self) -> bool:
        if self.today.unmet:
            return not self.rival.unmet
        return bool(self.gain and is_proved(self.gain, self.noise))

    @property
    def is_lost(self) -> bool:
        if bool(self.today.unmet) != bool(self.rival.unmet):
            return bool(self.rival.unmet)
        return self.ratio * BEHIND < 1


class Verification(NamedTuple):
    races: list[Race]
    """Those of each rival that was measured at every load, and had no problem."""
    problems: list[str]
    loaded: list[str]
    """The files that a log shows loaded."""
    random: list[str]
    """What was random, for want of the real thing."""
    answers: Sequence[Note] = ()
    """What the check of the servers' answers found."""
    edits: Sequence[Edit] = ()
    """How all the servers differed from the user's, so that they could be raced."""

    @property
    def winner(self) -> str | None:
        """The rival that won at some load and lost at none. One with more changes must be worth them."""
        winner, lead = None, 0.0
        for variant in (UNTUNED, ALONE, TUNED, FORCED):
            own = [race for race in self.races if race.variant == variant]
            if any(race.is_won for race in own) and not any(race.is_lost for race in own):
                ratio = geometric_mean(race.ratio for race in own)
                if ratio > lead * SERVER.bias:
                    winner, lead = variant, ratio
        return winner

    def has_lost(self, variant: str) -> bool:
        return any((race.gain.high if race.gain else race.ratio) < 1 for race in self.races if race.variant == variant)


def require_server(request: TuneRequest, requirements: Sequence[TableRequirement]) -> None:
    """Refuses, before the tuning, a race that could not run after it."""
    if request.config is None and request.engine in ENGINES:
        raise InputError(f"the race starts a server, which needs the config.json of {request.settings.model}")
    servers.require_startable(request.line)
    if request.overrides.value("timing.max_rounds") == "1":
        raise InputError("timing.max_rounds must be at least 2, since one round of the race proves nothing")
    for variable in {one.variable for one in requirements if one.variable}:
        if (folder := request.line.variable(variable)) and Path(folder).resolve() == request.to.resolve():
            raise InputError(
                f"today's server reads {folder} through {variable}, so new tables there would have nothing to be "
                "raced against. Give another --to."
            )
    program, venv = request.line.launcher[0], request.overrides.value("engine.venv")
    is_found = venv or shutil.which(program, path=request.line.variable("PATH"))
    if request.is_own_command and not is_found and not request.is_dry_run:
        raise InputError(f"there is no program {program} here, with which to start the server. --plan needs none.")
    if request.overrides.within("model").given:
        events.warning("the model.* keys change only what is tuned. Give the server its own flags instead.")


def verify(
    request: TuneRequest,
    moves: Sequence[Move],
    requirements: Sequence[TableRequirement],
    alone: Sequence[TableRequirement],
    timing: Mapping[str, float],
) -> tuple[BatchResult, Verification]:
    """Races today's server against one with these moves, and against those that also read the tables.

    If `alone` has tables, a further rival reads those, and has none of the moves.
    """
    folder = (request.folder / "verify").absolute()
    variables, paths = _install(request, tuned := [*requirements, *alone], folder)
    variants: dict[str, list[TableRequirement]] = {UNTUNED: []} if moves else {}
    if alone:
        variants[ALONE] = list(alone)
    if read := [one for one in requirements if one.usage.used is Used.YES]:
        variants[TUNED] = read
    if forcing := forcing_edits(requirements):
        variants[FORCED] = list(requirements)
    forced = variables | {name: value for edit in forcing for name, value in edit.variables.items()}
    flags = {TODAY: [], UNTUNED: [], ALONE: [], TUNED: [], FORCED: [word for edit in forcing for word in edit.flags]}
    experiment, random = serving_experiment(request, folder, [move.as_flags() for move in moves], tuned)
    if tuned:
        # vLLM compiles an entry for long prompts at its first use, which stalls every stream for a second or two.
        # The race leaves them all in Triton's cache, where the user's next start finds them.
        experiment["workload"].setdefault("warmup_len", LARGEST_BATCH)
    experiment["engine"]["knobs"] |= {name: {"env": name} for name in forced}
    experiment["engine"]["knobs"][KNOB] = {
        "flags": flags,
        "implies": {ALONE: variables, TUNED: variables, FORCED: forced},
    }
    experiment["space"]["knobs"][KNOB] = [TODAY, *variants]
    if (sharing := side_by_side(request, moves)) and not sharing[1]:  # the command itself leaves room for rivals
        experiment["engine"]["starts_at_once"] = sharing[0] // gpu_sets(request)
    rivals = [{**{move.knob: TODAY if one == ALONE else move.value for move in moves}, KNOB: one} for one in variants]
    experiment |= {"strategy": {"name": "list", "configs": rivals}, "timing": dict(timing)}
    # It starts afresh, since an earlier race may have been of other files in the same folder.
    stage = run_servers(request, folder, "verify", experiment, request.race_overrides, fresh=True)
    verification = Verification([], ["No server was measured."], [], random)
    if stage.runs and stage.runs[0].trials:
        # vLLM looks for the experts' LoRA files only once an adapter has such weights, as kexp's own is known to.
        has_experts = "adapters" in random and request.served.layers and request.served.layers.expert_modules
        files = {
            variant: [paths[name] for one in own if has_experts or not one.adapts_experts for name in one.files]
            for variant, own in variants.items()
        }
        needs_check = bool(moves) and "weights" not in random and request.overrides.value("check.prompts") != "0"
        verification = _judge(stage.runs[0], files, random, needs_check)
        verification = _warm_winner(request, stage.runs[0], experiment, verification)
    return with_status(stage, bool(verification.problems)), verification._replace(edits=sharing_limits(request))


def _warm_winner(request: TuneRequest, run: Run, race: Mapping[str, Any], verification: Verification) -> Verification:
    """Starts a winner with tables once more if it compiled its graphs in the race. One that then fails is out.

    Such a start of vLLM keeps its Triton kernels in a folder where later starts, such as the user's, never look.
    """
    config = next((one.rival.config for one in verification.races if one.variant == verification.winner), None)
    if config is None or config[KNOB] == UNTUNED:
        return verification
    had_own_cache = not request.line.variable(vllm.TRITON_CACHE) and vllm.COMPILED in _log(run, config)
    error = _start_alone(request, race, config) if had_own_cache else None
    if not error:
        return verification
    others = [one for one in verification.races if one.rival.config != config]
    problems = [*verification.problems, f"The server with {KNOB}={config[KNOB]} failed to restart: {error}"]
    return _warm_winner(request, run, race, verification._replace(races=others, problems=problems))


def _start_alone(request: TuneRequest, race: Mapping[str, Any], config: Config) -> str | None:
    """Starts one of the race's servers for its warm-up, and keeps no result. Returns the error if it fails."""
    events.status("The winner starts once more, so that your own start finds its kernels compiled.")
    alone = {
        "space": race["space"] | {"default": dict(config)},
        "strategy": {"name": "list", "configs": [dict(config)]},
        "cases": {"concurrency": [request.streams]},
        "timing": {"max_rounds": 1},
        "check": {"prompts": 0},
    }
    overrides = request.race_overrides.without(*alone, "objective")
    with TemporaryDirectory(dir=request.folder.absolute()) as folder:  # where a launcher's job can write too
        stage = run_servers(request, Path(folder), "restart", {**race, **alone}, overrides, fresh=True)
        return next((trial.error for run in stage.runs for trial in run.trials), "its job ended before it was up")


def _install(
    request: TuneRequest, requirements: Sequence[TableRequirement], folder: Path
) -> tuple[dict[str, str], dict[str, Path]]:
    """Returns the variables with which a server finds the tables, and the path from which it then reads each file."""
    to = request.to.absolute()
    paths = {name: next(to.rglob(escape(name)), to / name) for one in requirements for name in one.files}
    variables = {one.variable: str(to) for one in requirements if one.variable}
    for installed in {one.installed_in for one in requirements if one.installed_in}:
        names = [name for one in requirements if one.installed_in for name in one.files]
        configs = write_overlay(folder / "overlay", installed, (paths[name] for name in names if paths[name].exists()))
        search_path = request.line.variable("PYTHONPATH")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "overlay"), search_path]))
        paths |= {name: configs / name for name in names}
    return variables, paths


def _judge(run: Run, files: Mapping[str, Sequence[Path]], random: list[str], needs_check: bool) -> Verification:
    """Reads the race's verdict. `files` has the files that each variant's log must show loaded."""
    configs = {trial.config[KNOB]: trial.config for trial in run.trials}
    failures = {trial.config[KNOB]: trial.error for trial in run.trials if not trial.ok}
    problems = [f"The server with {KNOB}={variant} failed: {error}" for variant, error in failures.items()]
    loaded, races = list[str](), list[Race]()
    for variant in (variant for variant in files if not {variant, TODAY} & failures.keys()):
        if not (own := _races(run, configs.get(TODAY), configs.get(variant))):
            problems.append(f"The budget ended before the server with {KNOB}={variant} was raced at every load.")
            continue
        seen = set(map(Path, loaded_files(_log(run, configs[variant]))))
        loaded += [path.name for path in files[variant] if path in seen]
        if missing := [path for path in files[variant] if path not in seen]:
            problems += [f"With {KNOB}={variant}, the log does not show {path} loaded." for path in missing]
        elif needs_check and "logprob_gap" not in (own[0].rival.metrics or ()):
            problems.append(
                "Other flags may give other answers, and these were not checked. check.prompts=0 allows that."
            )
        else:
            races += own
    return Verification(races, list(dict.fromkeys(problems)), list(dict.fromkeys(loaded)), random, list(answers(run)))


def _log(run: Run, config: Config) -> str:
    return read_text(run.folder / layout.SERVERS / config_id(config) / "server.log", errors="replace")


def _races(run: Run, today: Config | None, rival: Config | None) -> list[Race]:
    """Returns the rival's race at every load, or none if one is missing."""
    races = []
    for standing in (run.standings[row.case] for row in run.manifest.rows):
        if today is None or rival is None or not {today, rival} <= standing.searched.keys():
            return []
        final = standing.decided
        is_paired = final and final.verdict and {today, rival} <= set(final.verdict.rivals)
        before, after = standing.latest[today], standing.latest[rival]
        gain = paired_gain(before.samples_us, after.samples_us) if is_paired else None
        races.append(Race(rival[KNOB], before, after, gain, server_noise(final or after)))
    return races
