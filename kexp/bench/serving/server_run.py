"""One start of one config's server: its warm-up, its measurements, and its report."""

from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from typing import Any

from kexp.bench.serving.command import command_for, filled
from kexp.bench.serving.load import Load
from kexp.bench.serving.metrics import sampling_memory, summed_up
from kexp.bench.serving.requests import Request, salted
from kexp.bench.serving.server import Failure, Server, free_port
from kexp.core import events, layout
from kexp.core.experiment import Experiment
from kexp.core.files import read_json, write_json
from kexp.core.point import Case, Config, Point, format_pairs
from kexp.core.serving import config_id
from kexp.core.trial import Phase, Status, TimeLimit
from kexp.hardware.detect import visible_gpus
from kexp.hardware.lock import GpuLock

SHOWN_PORT = 8000
WHOLE = 0.9  # of the tokens asked for


class ServerRun:
    def __init__(self, experiment: Experiment, config: Config, requests: list[Request], run_folder: Path) -> None:
        assert experiment.serving is not None
        self._experiment, self._serving, self._config, self._requests = experiment, experiment.serving, config, requests
        self._folder, self._port = run_folder.absolute() / layout.SERVERS / config_id(config), free_port()
        self._options = self._folder / "options.yaml"
        self._launch = command_for(self._serving, config, self._port, self._options)
        self._salts = count()

    async def start(self, stack: AsyncExitStack) -> Failure | None:
        """The server runs, and holds its GPUs' locks, until the stack closes."""
        hardware, method, workload = self._experiment.hardware, self._experiment.method, self._serving.workload
        alike = [gpu.uuid for gpu in visible_gpus() if gpu.name == hardware.device_name]
        self._gpus = alike[: self._config.get("tp")]
        for uuid in sorted(self._gpus):
            await stack.enter_async_context(GpuLock(uuid).turn())
        write_json(self._options, self._launch.options)  # JSON is YAML
        self._report(None)
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}
        self._server = stack.enter_context(Server(self._launch, self._port, devices, self._folder / "server.log"))
        *_, starting = method.time_limits
        try:
            await self._server.wait_until_ready(self._serving.engine.ready, starting)
            if workload.warmup:  # a first request may compile kernels, which belongs to starting
                await self._load(starting).send(self._fresh()[: workload.warmup], None, None, 0)
        except Failure as failure:
            return self._server.explained(failure)
        return None

    async def measure(self, case: Case, phase: Phase, rounds: int) -> tuple[list[Point], Failure | None]:
        try:
            measured = [await self._round(case, phase) for _ in range(rounds)]
            for proof in (proof for proof in self._launch.proofs if proof not in self._server.log()):
                raise Failure(Status.ERROR, f"the table was not loaded: the server's log lacks '{proof}'")
        except Failure as failure:
            return [], self._server.explained(failure)
        return measured, None

    async def _round(self, case: Case, phase: Phase) -> Point:
        _, running, _ = self._experiment.method.time_limits
        load = self._load(running)
        with sampling_memory(self._server.host_bytes, self._gpus, self._serving.workload.memory_interval_s) as memory:
            outcome = await load.send(self._fresh(), case.get("concurrency"), case.get("rate"), self._experiment.seed)
        if outcome.was_saturated:
            where = format_pairs(case) or "this load"
            events.warning(f"at {where}, the load generator was short of CPU, so latencies are overstated")
        metrics = summed_up(outcome, memory)
        self._check_length(metrics["tokens"])
        self._report(
            {"case": case, "phase": phase, **metrics, "client_saturated": outcome.was_saturated, "memory": memory}
        )
        return metrics

    def _check_length(self, produced: int) -> None:
        """Replies that are cut short make every latency look good."""
        asked = sum(request.output_len for request in self._requests)
        if produced == len(self._requests) < asked:
            raise Failure(Status.ERROR, "every reply ended at its first token")
        if produced < WHOLE * asked:
            said = f"{format_pairs(self._config) or 'the server'} gave {produced / asked:.0%} of the tokens asked for"
            events.warning(f"{said}, so its figures are not those of this workload")

    def _load(self, silence: TimeLimit) -> Load:
        known = {"model": self._serving.model or ""}
        extra = {key: filled(v, known) if isinstance(v, str) else v for key, v in self._serving.engine.request.items()}
        return Load(self._server.url, extra, silence)

    def _fresh(self) -> list[Request]:
        return salted(self._requests, next(self._salts), self._serving.workload.vocab_size)

    def _report(self, measurement: dict[str, Any] | None) -> None:
        path = self._folder / layout.REPORT
        earlier = read_json(path)["measurements"] if path.exists() else []
        command = str(command_for(self._serving, self._config, SHOWN_PORT, self._options))
        write_json(
            path,
            {"config": self._config, "command": command, "measurements": earlier + [measurement] * bool(measurement)},
        )
