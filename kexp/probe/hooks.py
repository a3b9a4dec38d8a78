"""In each process under `kexp tune`: follows the program's steps and its autotuner, and stops a program that goes on.

The probe imports neither torch nor Triton before the program does, and none of its errors reaches the program.
"""

import atexit
import faulthandler
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import wraps
from pathlib import Path
from typing import Any

from kexp.backends.triton import dynamo
from kexp.backends.triton.hook import is_in_cuda_graph, time_on_host
from kexp.backends.triton.kernels import layers_of, name_of
from kexp.backends.triton.watching import noticed
from kexp.core.imports import after_import
from kexp.probe.record import (
    GRACE_S,
    RECORDS,
    RUNNING,
    SHOW_STACKS,
    VARIABLE,
    Beat,
    ProbeRecord,
    ProbeSettings,
    process_file,
)
from kexp.probe.results import ProgramResults, leaves_of
from kexp.probe.tracing import StepTracer

# Slow steps end the first start early: once it has had this many, and they have taken this long.
FEWEST_STEPS, LONGEST_S = 6, 30
# kexp waits for a process that has come this share of the way. A parent that only tries a kernel will never arrive.
UNDER_WAY = 0.1


def start_probe() -> None:
    ProcessProbe(ProbeSettings(**json.loads(os.environ[VARIABLE]))).install()


class ProcessProbe:
    def __init__(self, settings: ProbeSettings) -> None:
        self._settings, self._is_counting = settings, settings.beat is None
        self._tracer: Any = None
        self._first_pid = os.getpid()
        self._begin()

    def _begin(self) -> None:
        self._record, self._results, self._started = ProbeRecord(), ProgramResults(), time.monotonic()
        self._firsts: dict[Beat, tuple[int, float]] = {}
        """The identity of each beat's first source, such as an optimizer, and the time of its first beat."""
        self._named = 0
        self._in_graphs: set[Beat] = set()
        self._autotuned_steps: set[int] = set()
        self._is_autotuning = self._is_in_backward = self._is_under_way = self._is_finished = False
        # A forked child must not stop its parent's profiler, nor free it.
        self._inherited, self._tracer = self._tracer, self._tracer and StepTracer(sys.modules["torch"])

    def install(self) -> None:
        # Results can be compared only if each start draws the same numbers. The program's own seeds come later.
        rank = os.environ.get("RANK", "")
        seed = (self._settings.seed + (int(rank) if rank.isdecimal() else 0)) % 2**32
        self._after_import("random", lambda random: random.seed(seed))
        self._after_import("numpy.random", lambda random: random.seed(seed))
        self._after_import("torch", lambda torch: torch.manual_seed(seed))
        self._after_import("torch", self._hook_torch)
        self._after_import("triton", lambda triton: _wrap(triton.runtime.Autotuner, "_bench", self._benchmark))
        self._after_import("triton.runtime.interpreter", self._hook_interpreter)
        self._after_import("torch._inductor.async_compile", _hook_inductor)
        if self._settings.beat in (None, Beat.LAUNCH):  # a timed step is spared this cost at each launch
            self._after_import("triton", lambda triton: _wrap(triton.JITFunction, "run", self._launch))
            self._after_import("torch._inductor.output_code", self._hook_compiled_graphs)
        with suppress(RuntimeError):  # a daemon may have no standard error
            faulthandler.register(SHOW_STACKS)
        os.register_at_fork(after_in_child=self._begin)
        # Unlike atexit, this also runs at the end of a process that multiprocessing has forked.
        threading._register_atexit(self._after_main)  # type: ignore[attr-defined]
        atexit.register(self._leave)  # it is the first to be registered, and so the last to run

    def _after_import(self, module: str, action: Callable[[Any], Any]) -> None:
        after_import(module, self._guard()(action))

    def _hook_torch(self, torch: Any) -> None:
        self._tracer = StepTracer(torch)
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        _wrap(torch.autograd.profiler.profile, "_prepare_trace", self._lend_profiler)
        _wrap(torch.autograd.profiler.profile, "__exit__", self._take_profiler_back)
        uncompiled = torch._disable_dynamo(lambda optimizer, *_: self._optimized(optimizer))
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(uncompiled)
        if self._settings.beat == Beat.LAUNCH:  # only the main thread can pause the trace for the autotuner
            torch.autograd.set_multithreading_enabled(False)

    def _hook_interpreter(self, interpreter: Any) -> None:
        _wrap(interpreter.InterpretedFunction, "run", self._interpret)

    def _hook_compiled_graphs(self, output_code: Any) -> None:
        _wrap(output_code.CompiledFxGraph, "__call__", self._launch)

    def _optimized(self, optimizer: Any) -> None:
        if not self._is_counting and Beat.OPTIMIZER not in self._firsts:
            with self._guard():  # a sharded model's gradients are found only here
                if not is_in_cuda_graph():
                    self._results.set_gradients(one for group in optimizer.param_groups for one in group["params"])
        self._beat(Beat.OPTIMIZER, optimizer)

    def _backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # a checkpointed layer has one of its own
            backward(tensors, *args, **kwargs)
            return
        self._is_in_backward = True
        try:
            backward(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        with self._guard():
            if not (self._is_counting or is_in_cuda_graph()):
                given = tensors if isinstance(tensors, list | tuple) else [tensors]
                roots = [root for root in given if hasattr(root, "grad_fn")]
                self._results.add_losses(roots)
                if Beat.BACKWARD not in self._firsts:
                    self._results.set_gradients(leaves_of(roots))
        self._beat(Beat.BACKWARD)

    def _replay(self, replay: Callable[..., Any], graph: Any) -> None:
        self._launch(replay, graph)
        self._beat(Beat.REPLAY, graph)

    def _launch(self, launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_counting:
            self._name_new_kernels()
        if self._settings.beat in (None, Beat.LAUNCH) and not kwargs.get("warmup"):
            self._beat(Beat.LAUNCH)
        return launch(*args, **kwargs)

    def _name_new_kernels(self) -> None:
        """This cannot wait for the exit, by when Python has forgotten the file of a script."""
        for kernel in noticed()[self._named :]:
            self._named += 1
            with self._guard():
                function = layers_of(kernel)[-1].fn.__name__
                self._record.functions[str(name_of(kernel) or function)] = function

    def _interpret(self, run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._tracer.interpreting(kernel.fn.__name__) if self._tracer else nullcontext():
                return run(kernel, *args, **kwargs)

        self._record.is_interpreted = True
        return self._launch(timed, *args, **kwargs)

    def _benchmark(self, bench: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with self._guard():
            self._autotuned_steps.add(self._record.counts.get(str(self._settings.beat), 0) + 1)
            if self._may_trace():
                self._tracer.pause()
            if sys.modules["triton"].knobs.runtime.interpret and tuner._do_bench is None:
                tuner.do_bench = time_on_host
        started, self._is_autotuning = time.monotonic(), True
        try:
            return bench(tuner, *args, **kwargs)
        finally:
            self._is_autotuning = False
            self._record.autotuning_s += time.monotonic() - started
            self._record.autotuned_configs += 1

    def _lend_profiler(self, prepare: Callable[..., Any], profile: Any) -> None:
        if not self._tracer.owns(profile):
            with self._guard():
                self._tracer.pause()
            self._tracer.is_lent = True
        prepare(profile)

    def _take_profiler_back(self, stop: Callable[..., Any], profile: Any, *error: Any) -> Any:
        result = stop(profile, *error)
        if profile.enabled and not self._tracer.owns(profile):
            self._tracer.is_lent = False
            self._tracer.keep(profile)
        return result

    def _beat(self, beat: Beat, source: object = None) -> None:
        """Counts a beat of its first source. A model may have two optimizers, and a step several graphs."""
        counts, is_last = self._record.counts, False
        with self._guard():
            identity, first_at = self._firsts.setdefault(beat, (id(source), time.monotonic()))
            if is_in_cuda_graph():
                if beat is not Beat.LAUNCH:  # from now on only the graph's replays tell the steps
                    self._in_graphs.add(beat)
                    counts.pop(beat, None)
            elif identity == id(source) and beat not in self._in_graphs and not self._is_autotuning:
                counts[beat] = count = counts.get(beat, 0) + 1
                limit = self._limit(beat, count, time.monotonic() - first_at)
                is_last = count >= limit
                if not self._is_under_way and count > UNDER_WAY * limit:
                    self._is_under_way = True
                    with suppress(OSError):  # a rank that cannot reach the folder must still stop with the others
                        process_file(self._settings.folder, RUNNING, os.getpid()).touch()
                if beat == self._settings.beat:
                    self._trace(beat, count)
        if is_last:
            # Every rank leaves at the same step, between two of them, where no checkpoint is half written.
            self._record.was_stopped = True
            self._finish()
            raise SystemExit(0)

    def _limit(self, beat: Beat, count: int, elapsed_s: float) -> float:
        limit = self._settings.limits.get(beat, math.inf)
        if not self._is_counting:
            return limit
        if beat is not next(one for one in Beat if one in self._record.counts):  # it is only a part of a step
            return math.inf
        # Ranks' clocks differ, so the first that finds the steps slow names a later one, at which all stop.
        agreed = Path(self._settings.folder, f"last {beat}")
        if beat is not Beat.LAUNCH and count >= FEWEST_STEPS and elapsed_s > LONGEST_S:
            with suppress(FileExistsError):
                agreed.symlink_to(str(count + 2))
        return min(limit, int(agreed.readlink().name)) if agreed.is_symlink() else limit

    def _trace(self, beat: Beat, count: int) -> None:
        if count == 1 and beat is not Beat.LAUNCH:
            self._record.first_step_s = time.monotonic() - self._started
        if count >= self._settings.warmup and self._may_trace():
            self._tracer.resume()
            if beat is not Beat.LAUNCH:
                self._tracer.mark(count)

    def _may_trace(self) -> bool:
        """A profiler must be stopped by the thread that has started it."""
        is_main = threading.current_thread() is threading.main_thread()
        return bool(self._tracer) and is_main and not (self._is_counting or self._is_finished)

    def _finish(self) -> None:
        record = self._record
        if self._is_finished or not record.counts:
            return
        with self._guard():
            record.first_step_s = record.first_step_s or time.monotonic() - self._started
            record.rank = _rank()
            if self._may_trace():
                self._tracer.pause()
            if self._tracer and self._settings.beat == Beat.LAUNCH:
                record.steps = self._tracer.whole()
            elif self._tracer:
                record.steps = [step for step in self._tracer.steps() if step.number not in self._autotuned_steps]
            record.results = self._results.values()
        self._is_finished = not (self._tracer and self._tracer.is_lent)  # that trace may yet end, before the process
        with suppress(OSError):
            record.write(process_file(self._settings.folder, RECORDS, os.getpid()))

    def _after_main(self) -> None:
        self._finish()
        if os.getpid() != self._first_pid:
            self._leave()

    def _leave(self) -> None:
        """A process that was stopped waits here for kexp to end the whole command.

        If it exited, a wrapper script or a parent would go on to evaluate or upload a run that was cut short.
        """
        if self._record.was_stopped:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the program's own handler may save a checkpoint
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
        with suppress(OSError):
            process_file(self._settings.folder, RUNNING, os.getpid()).unlink()
        if self._record.was_stopped:
            time.sleep(2 * GRACE_S)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record.problem = self._record.problem or f"{type(error).__name__}: {error}".splitlines()[0]


def _hook_inductor(async_compile: Any) -> None:
    """Keeps the key of Triton's cache the same in every start.

    Inductor may switch Triton to torch's own ptxas, whose version is a part of that key. A start that compiles its
    graphs has fixed the key by then. One that finds them cached has not, and would autotune every kernel again.
    """

    def with_fixed_key(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):  # there may be no GPU
            sys.modules["torch.utils._triton"].triton_hash_with_backend()
        return load(*args, **kwargs)

    _wrap(async_compile.AsyncCompile, "triton", with_fixed_key)


def _rank() -> str:
    from multiprocessing import current_process  # torch has imported it by now

    return os.environ.get("RANK") or current_process().name


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Gives each call of a function or method to `around`, with the function itself as the first argument."""
    own = getattr(owner, name)

    @wraps(own)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(own, *args, **kwargs)

    dynamo.never_compile(wrapped)
    setattr(owner, name, wrapped)
