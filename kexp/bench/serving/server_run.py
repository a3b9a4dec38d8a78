"""One start of one config's server: its warm-up, its rounds and its report.

Engines compile kernels and capture graphs while they serve, at the first batch of each new size. That slows the first
rounds at every load, and now and then a later one, so those rounds are left out. They are recognised by their mean
latency a token, which a stall raises whether or not requests arrive at a fixed rate.
"""

import asyncio
import math
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from kexp.bench.serving.check import AnswerCheck
from kexp.bench.serving.client import Client
from kexp.bench.serving.command import SHOWN_PORT, command_for, fill_in, write_tokenizer
from kexp.bench.serving.load import LoadGenerator, round_metrics, sampling_memory
from kexp.bench.serving.max_rate import find_max_rate
from kexp.bench.serving.requests import Request, arrivals, rising_prompts, salted
from kexp.bench.serving.samples import as_text
from kexp.bench.serving.server import Failure, Server, reserved_port, warnings_in
from kexp.bench.serving.task import task_score
from kexp.core import events, layout, reads, secrets
from kexp.core.experiment import Experiment
from kexp.core.files import read_json, write_json
from kexp.core.point import Case, Config, Point, format_pairs
from kexp.core.serving import MAX_RATE, WHOLE, config_id, is_max_rate
from kexp.core.trial import Phase, Status, TimeLimit
from kexp.hardware.detect import used_bytes, used_joules
from kexp.hardware.gpu import Gpu, visibility

IDLE_SAMPLE_S = 0.2
STALL = 1.2  # times the usual latency
STILL_WARMING = 1.05  # a round that beats all before it by this much
MAX_EXTRA_ROUNDS = 6
GREETING = Request(({"role": "user", "content": "Hello."},), 1)
NO_TEMPLATE = re.compile(r"chat.template", re.I)


Round = tuple[Point, dict[str, Any]]  # its metrics, and the details that only the report has


class Footprint(NamedTuple):
    host_bytes: float = 0
    gpu_bytes: float = 0
    first_gpu_bytes: float = 0
    """Every server uses the first GPU, so that one decides how many fit."""
    idle_cores: float = 0
    """Some engines poll for work in a busy loop."""


@dataclass
class Traffic:
    """What every server of a run is sent."""

    requests: list[Request]
    as_chat: bool | None = None
    """Whether conversations go to the chat endpoint. The first server to start settles it for all."""
    began: float = field(default_factory=time.time)
    """A file that has been written since is some server's output, such as a log, and no input of the next one."""

    @property
    def summary(self) -> dict[str, Any]:
        """What the report says of it."""
        requests = self.requests
        return {
            "real": sum(request.is_real for request in requests),
            "conversations": sum(isinstance(request.prompt, tuple) for request in requests),
            "samples": len(requests),
            "turns": sum(1 + len(request.follow_ups) for request in requests),
            "chat": bool(self.as_chat),
            "exact": all(request.is_exact for request in requests),
            "settings": sorted({name for request in requests for name in request.settings}),
        }


class ServerRun:
    def __init__(
        self, experiment: Experiment, config: Config, traffic: Traffic, run_folder: Path, gpus: Sequence[Gpu]
    ) -> None:
        assert experiment.serving is not None
        self._experiment, self._serving, self._config, self._traffic = experiment, experiment.serving, config, traffic
        self._folder, self._held = run_folder.absolute() / layout.SERVERS / config_id(config), ExitStack()
        self.port = self._held.enter_context(reserved_port())
        self._command, self.gpus = command_for(self._serving, config, self.port, self._folder), gpus
        given = [self._command, self._serving.engine.request, self._serving.check.task]
        self._mask = secrets.masker(given, self._command.api_key)
        self._server: Server | None = None
        self.client = Client(self.port, self._command.api_key, self._mask, self._serving.model)
        self._salts, self._rounds = count(), dict[Case, list[Round]]()
        self._served = defaultdict[Case, list[float]](list)
        self.footprint, self.start_s = Footprint(), 0.0

    async def start(self) -> None:
        (*_, starting), began = self._experiment.method.time_limits, time.monotonic()
        write_json(self._command.options_file, self._command.options)  # JSON is YAML
        if self._command.tokenizer:
            requests = self._traffic.requests
            texts = [as_text(request.prompt) for request in requests if not isinstance(request.prompt, list)]
            texts += [follow_up.text for request in requests for follow_up in request.follow_ups]
            write_tokenizer(self._command.tokenizer, self._serving.vocab_size, texts)
        self._report(starts=1)
        before = self._used_bytes()
        environment = visibility(self.gpus, as_numbers=True)  # older engines read only whole numbers here
        server = self._server = Server(self._command, self.port, environment, self._folder / "server.log", self._mask)
        try:
            await server.wait_until_ready(self._serving.engine.ready, starting)
            if self._serving.engine.scoring or "{served_name}" in repr([self._serving.engine, self._serving.check]):
                await self.client.find_served_name(starting)
            if self._traffic.as_chat is None:
                self._traffic.as_chat = await self._takes_chat(starting)
            if self._serving.workload.warmup:  # a first request may compile kernels, which belongs to starting
                await self._warm_up(starting)
        except Failure as failure:
            raise server.explain(failure, at_start=True) from None
        self._report(traffic=self._traffic.summary)
        grown = [max(0, after - was) for after, was in zip(self._used_bytes(), before, strict=True)]
        busy_s = server.cpu_seconds()
        await asyncio.sleep(IDLE_SAMPLE_S)
        self.footprint = Footprint(0, sum(grown), sum(grown[:1]), (server.cpu_seconds() - busy_s) / IDLE_SAMPLE_S)
        self.start_s = time.monotonic() - began
        self._report(start_s=[round(self.start_s, 1)])

    def handed_to(self, config: Config) -> "ServerRun":
        """Gives this start's server the options of another config, and returns that config's run on it."""
        run = copy(self)
        run._config, run._folder, run._rounds = config, self._folder.with_name(config_id(config)), {}
        run._served = defaultdict(list)
        write_json(self._command.options_file, command_for(self._serving, config, self.port, run._folder).options)
        run._report(traffic=self._traffic.summary)
        return run

    @property
    def has_ended(self) -> bool:
        return bool(self._server and self._server.exit_description())

    async def check(self, check: AnswerCheck) -> Point:
        """Checks the server's answers, and runs any task of the user's. Returns the metrics of both."""
        assert self._server is not None
        try:
            finding = await check.judge(self._config, self.client)
        except Failure as failure:
            raise self._server.explain(failure, at_start=True) from None
        self._report(answers=finding.record)
        if finding.fault:
            raise Failure(Status.WRONG, finding.fault, at_start=True, metrics=finding.metrics or None)
        if not (task := self._serving.check.task) or self.has_ended:
            return finding.metrics
        limit = self._experiment.method.time_limits[-1]
        return Point(finding.metrics, task_score=await task_score(task, self.client, self._folder / "task.log", limit))

    def stop(self) -> None:
        if self._server:
            self._record_inputs()  # a failure is as stale as a time, once the script is mended
            self._report(warnings=warnings_in(self._server.log()))
            self._server.stop()
        self._held.close()

    async def measure(
        self, case: Case, phase: Phase, numbers: range, others_bytes: float, in_turns: bool, lost_us: float
    ) -> list[Point]:
        """Returns the metrics of the phase's rounds with these numbers, or of one if all have cost over `lost_us`.

        `others_bytes` is other servers' GPU memory.
        """
        assert self._server is not None
        try:
            if is_max_rate(case):
                # Rivals meet the same arrivals in a round. Each round has its own, so that the interval covers luck.
                seeds = [self._experiment.seed + 2 * number + (phase is Phase.FINAL) for number in numbers]
                kept = [
                    await self._max_rate(case, seed, others_bytes)
                    for seed in seeds
                    if not self._has_lost(case, lost_us)
                ]
            else:
                kept = await self._steady_rounds(case, len(numbers), others_bytes, lost_us)
            for text in map(self._mask, self._command.expected_in_log):
                if text not in self._server.log():
                    raise Failure(Status.ERROR, f"the table was not loaded: the server's log lacks '{text}'")
        except Failure as failure:
            raise self._server.explain(failure) from None
        self._record_inputs()
        self.footprint = self.footprint._replace(host_bytes=self._server.host_bytes())
        self._warn(case, kept)
        how = {"phase": phase, "in_turns": in_turns and phase is not Phase.SEARCH}
        self._report(measurements=[{"case": case, **how, **metrics, **details} for metrics, details in kept])
        return [metrics for metrics, _ in kept]

    def _has_lost(self, case: Case, lost_us: float) -> bool:
        costs = (self._serving.objective.cost_us(metrics) for metrics, _ in self._rounds.get(case, ()))
        return lost_us < math.inf and min(costs, default=0) > lost_us

    async def _steady_rounds(self, case: Case, most: int, others_bytes: float, lost_us: float) -> list[Round]:
        rounds, method = self._rounds.setdefault(case, []), self._experiment.method
        first, warmup_rounds = len(rounds), max(method.warmup_rounds, bool(self._serving.workload.warmup))
        wanted = most
        while not (choice := choose_rounds(_latencies(rounds), first, wanted, warmup_rounds)):
            rounds.append(await self._round(case, self._salted_requests(), self._experiment.seed, others_bytes))
            wanted = 1 if self._has_lost(case, lost_us) else most
        self._report(
            left_out=[
                {"case": case, "cause": "stall" if index in choice.stalled else "warm-up", **rounds[index][0]}
                for index in range(first, len(rounds))
                if index not in choice.kept
            ]
        )
        return [(rounds[index][0], rounds[index][1] | {"settled": choice.has_settled}) for index in choice.kept]

    async def _max_rate(self, case: Case, seed: int, others_bytes: float) -> Round:
        """Makes one search for the highest rate, which counts as one round."""
        searches, size = self._rounds.setdefault(case, []), len(self._traffic.requests)
        if searches and not searches[-1][0][MAX_RATE]:  # it has lost, and the lowest rates take longest
            return searches[-1]
        at_once = Point(concurrency=case.get("concurrency", size))
        if at_once not in self._rounds:
            await self._steady_rounds(at_once, 1, others_bytes, math.inf)
        details = {}

        async def send(rate: float, least: int) -> Point:
            requests = [one for _ in range(max(1, math.ceil(least / size))) for one in self._salted_requests()]
            metrics, details[rate] = await self._round(Point(case, rate=rate), requests, seed, others_bytes)
            return metrics

        burst, earlier = self._rounds[at_once][-1][0], [metrics[MAX_RATE] for metrics, _ in searches]
        best, tried = await find_max_rate(send, self._serving.objective, burst, earlier, self._served[case])
        self._served[case] += [point["requests_per_s"] for point in tried]
        self._report(curve=[{"case": case, **point} for point in tried])
        seconds = round(sum(point["seconds"] for point in tried), 3)
        lowest_failure = min(point["rate"] for point in tried if not point["passed"])
        cause = {"client_saturated": details[lowest_failure]["client_saturated"]}  # kexp itself may have been the limit
        searches.append((Point(best, seconds=seconds), details[best[MAX_RATE] or lowest_failure] | cause))
        return searches[-1]

    async def _round(self, case: Case, requests: Sequence[Request], seed: int, others_bytes: float) -> Round:
        assert self._server is not None
        _, running, _ = self._experiment.method.time_limits
        schedule = arrivals(requests, case.get("rate"), _speed(case, requests), seed)
        uuids, every_s = [gpu.uuid for gpu in self.gpus], self._serving.workload.memory_interval_s
        with sampling_memory(self._server.host_bytes, uuids, every_s) as memory:
            before = used_joules(uuids)
            outcome = await self._load(running).send(requests, case.get("concurrency"), schedule)
            joules = used_joules(uuids) - before
        if self._serving.objective.metric == "joules_per_token" and not joules > 0:
            raise Failure(Status.ERROR, "the objective is joules_per_token, and no GPU's energy counter has moved")
        if all(reply.tokens == 1 for reply in outcome.replies) and any(one.output_len > 1 for one in requests):
            is_bare = isinstance(requests[0].prompt, str) and not requests[0].is_exact
            advice = ". A chat model may need its template: set workload.endpoint=chat" if is_bare else ""
            raise Failure(Status.ERROR, f"every reply ended at its first token{advice}")
        details = {"client_saturated": outcome.was_saturated, "memory": memory}
        return round_metrics(outcome, schedule, memory, others_bytes, joules), details

    async def _warm_up(self, limit: TimeLimit) -> None:
        workload, load = self._serving.workload, self._load(limit)
        try:
            for request in rising_prompts(workload, self._serving.engine.takes_tokens, self.client.model):
                await load.send([salted(request, next(self._salts), workload.vocab_size, None)], None, None)
        except Failure as failure:
            # A server refuses a prompt that is too long for it. If it has crashed instead, the next requests fail too.
            if failure.status is not Status.ERROR:
                raise
        await load.send(self._salted_requests()[: workload.warmup], None, None)

    async def _takes_chat(self, limit: TimeLimit) -> bool:
        """Whether there are conversations, and a chat template for them. A base model has none."""
        endpoint = self._serving.workload.endpoint
        if endpoint != "auto" or not any(isinstance(request.prompt, tuple) for request in self._traffic.requests):
            return endpoint == "chat"
        try:
            await replace(self._load(limit), as_chat=True).send([GREETING], None, None)
        except Failure as failure:
            if NO_TEMPLATE.search(failure.reason):
                return False
            raise
        return True

    def _record_inputs(self) -> None:
        """Records the files that the server was given, so that its trials are not resumed once one has changed."""
        run_folder = self._folder.parents[1]
        named = reads.named_by([*self._command.argv, *self._command.env.values()])
        named += reads.named_by(self._serving.check.task)
        recorded = {name for name, _ in reads.recorded(run_folder)}
        for name in dict.fromkeys([*named, *self._command.inputs]):
            with suppress(OSError):  # a model may have no config.json
                if name not in recorded and not reads.is_written_since(Path(name), self._traffic.began):
                    reads.record(run_folder, name, reads.fingerprint(Path(name)))

    def _warn(self, case: Case, kept: Sequence[Round]) -> None:
        """Warns through notes, which are shown once however many rounds repeat them."""
        if any(details["client_saturated"] for _, details in kept):
            where = format_pairs(case) or "this load"
            events.note(f"at {where}, the load generator was short of CPU, so latencies are overstated")
        share = kept[0][0].get("output_share", 1)
        if share < WHOLE:  # replies that are cut short make every latency look good
            shortfall = f"{format_pairs(self._config) or 'the server'} gave {share:.0%} of the tokens asked for"
            events.note(f"{shortfall}, so its figures are not those of this workload")

    def _used_bytes(self) -> list[int]:
        return used_bytes([gpu.uuid for gpu in self.gpus])

    def _load(self, silence: TimeLimit) -> LoadGenerator:
        engine, known = self._serving.engine, {"model": self._serving.model or "", "served_name": self.client.model}
        fields = {key: fill_in(one, known) if isinstance(one, str) else one for key, one in engine.request.items()}
        return LoadGenerator(self.client, secrets.reveal(fields), engine.exact, bool(self._traffic.as_chat), silence)

    def _salted_requests(self) -> list[Request]:
        number, vocab_size = next(self._salts), self._serving.workload.vocab_size
        return [salted(request, number, vocab_size, self._serving.engine.salt) for request in self._traffic.requests]

    def _report(self, starts: int = 0, **parts: list[Any] | dict[str, Any]) -> None:
        """Adds to the config's report, which earlier starts may have begun. A list extends the one that is there."""
        path = self._folder / layout.REPORT
        report = read_json(path) if path.exists() else {"measurements": []}
        for name, part in parts.items():
            report[name] = [*report.get(name, ()), *part] if isinstance(part, list) else part
        command = str(command_for(self._serving, self._config, SHOWN_PORT, self._folder))
        write_json(
            path, {"config": self._config, **report, "command": command, "starts": report.get("starts", 0) + starts}
        )


def _latencies(rounds: Sequence[Round]) -> list[float]:
    return [metrics["latency_mean_ms"] / metrics["output_len_mean"] for metrics, _ in rounds]


def _speed(case: Case, requests: Sequence[Request]) -> float | None:
    """A trace that is given no load runs at its own pace."""
    return case.get("speed", None if case or requests[0].arrival_s is None else 1.0)


class RoundChoice(NamedTuple):
    kept: list[int]
    stalled: list[int]
    """The rounds that were slow after the server had been steady. Those before that are its warm-up."""
    has_settled: bool


def choose_rounds(latencies: Sequence[float], first_new: int, wanted: int, warmup_rounds: int) -> RoundChoice | None:
    """Picks `wanted` rounds to keep of those from `first_new` on. Returns None if another round is needed."""
    candidates = range(max(first_new, warmup_rounds), len(latencies))
    if len(candidates) < wanted:
        return None
    limit = STALL * median_low(latencies[warmup_rounds:])
    steady = [index for index in candidates if latencies[index] <= limit]
    is_warming = not first_new and warmup_rounds and STILL_WARMING * latencies[-1] < min(latencies[:-1])
    if len(steady) >= wanted and not is_warming:
        since = first_new or steady[0]
        stalled = [index for index in candidates if index >= since and index not in steady]
        return RoundChoice(steady[-wanted:], stalled, has_settled=True)
    if len(candidates) >= wanted + MAX_EXTRA_ROUNDS:
        return RoundChoice(list(candidates[-wanted:]), [], has_settled=False)
    return None
