"""`kexp tune -- PROGRAM` from an empty cache, confirmed with torch.profiler. Needs a GPU, fla-core and liger-kernel.

python benchmarks/capture_proof.py [delta] [hybrid] [compiled] [autotuner] --out DIR [key=value ...]

delta       the gated delta rule, tuned at 8,192 tokens, and then timed pinned and unpinned at three sizes
hybrid      experiments/capture/hybrid_lm.py: the capture's size, the kernels searched, the breakdown and the gain
compiled    the same under torch.compile
autotuner   the time of the gated delta rule's first step with Triton's autotuner alone

The confirmation shares no code with kexp's profile: a GEMM is what aten's products launch, and a Triton kernel is what
Triton's cache holds. It has starts of its own. Where the host sets a step's time, that differs between any two starts,
so kexp also reads those very starts.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from kexp.capture.wrapper import wrapper_environment
from kexp.probe.record import Beat, ProbeSettings

PROGRAMS = Path(__file__).parents[1] / "experiments" / "capture"
KEXP = [sys.executable, "-m", "kexp"]
PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
WARMUP, REPEATS, STALL = 3, 30, 3
SIDES = ("unpinned", "pinned")


def traced(steps, with_host=False):
    """Returns the kernels of these steps in their order, and all the profiler's events."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    on_gpu = torch.cuda.is_available()  # without one, the script can still be rehearsed on a tiny program
    activities = [ProfilerActivity.CUDA] * on_gpu + [ProfilerActivity.CPU] * (with_host or not on_gpu)
    with profile(activities=activities) as profiler:
        for step in steps:
            step()
    device = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    kernels = [one for one in profiler.events() if one.device_type == device and not one.is_user_annotation]
    return sorted(kernels, key=lambda one: one.time_range.start), profiler.events()


def measure_delta(options):
    """Times the step at each size, and saves its results."""
    import gated_delta as program
    import torch

    figures = {}
    for tokens in (2048, 8192, 32768):
        torch.manual_seed(0)
        data = program.batch(tokens, 16, 128)
        steps = [lambda data=data: program.step(program.fused, *data)] * REPEATS
        results = [step() for step in steps[:WARMUP]][-1]
        torch.save([one.flatten()[::61].float().cpu() for one in results], options.measure.with_suffix(f".{tokens}.pt"))
        figures[tokens] = sum(kernel.time_range.elapsed_us() for kernel in traced(steps)[0]) / REPEATS
    return figures


def measure_hybrid(options):
    """Returns the microseconds of each kind of work in each step, by its number. Each batch is new, as in kexp."""
    import hybrid_lm as program

    settings = program.parse(arguments(options.cases[0]))
    step = program.trainer(settings)
    steps = [lambda number=number: step(number) for number in range(settings.steps)]
    for one in steps[:WARMUP]:
        one()
    kernels = traced(steps[WARMUP:])[0]
    gemms = {k.name for event in traced(steps[WARMUP:], True)[1] if event.name in PRODUCTS for k in event.kernels}
    compiled = {path.stem for path in Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.ttir")}

    def kind_of(name):
        if name in gemms and not name.startswith("Mem"):
            return "gemm"
        return "inductor" if name.startswith("triton_") else "triton" if name in compiled else "other"

    updates = [kernel.time_range.end for kernel in kernels if re.search("FusedAdam|_fused_adamw_", kernel.name)]
    each, times, triton = len(updates) // len(steps[WARMUP:]), {}, Counter()
    for number, (start, end) in enumerate(pairwise(updates[each - 1 :: each]), WARMUP + 2):
        times[number] = own = Counter()
        for kernel in (one for one in kernels if start < one.time_range.end <= end):
            own[kind := kind_of(kernel.name)] += kernel.time_range.elapsed_us()
            triton[re.sub(r"_\d+$", "", kernel.name)] += kernel.time_range.elapsed_us() * (kind == "triton")
        own["idle"] = end - start - own.total()
    heavy = [name for name, time_us in triton.items() if time_us > 0.02 * triton.total()]
    limit_us = STALL * median(own.total() for own in times.values())
    return {"steps": {number: own for number, own in times.items() if own.total() <= limit_us}, "heavy": heavy}


def arguments(case):
    return ["--tokens", "8192", *(["--compile"] if case == "compiled" else [])]


def timed(*command, **variables):
    started = time.monotonic()
    subprocess.run(list(map(str, command)), env=os.environ | variables, stdout=sys.stderr, check=False)
    return time.monotonic() - started


def confirm(case, folder):
    """Returns the measurements of the unpinned program and of the pinned."""
    for side, wrapper in zip(SIDES, ([], [*KEXP, "pin", folder / "work" / "raced", "--"]), strict=True):
        (own := folder / side).mkdir()
        probe = wrapper_environment() | ProbeSettings({}, 0, Beat.OPTIMIZER, WARMUP + 1).environment(own)
        timed(
            *wrapper, sys.executable, __file__, case, "--measure", own / "figures", **({} if case == "delta" else probe)
        )
        yield json.loads((own / "figures").read_text())


def report_delta(folder, before, after):
    import torch

    for tokens in before:
        results = (torch.load(folder / side / f"figures.{tokens}.pt") for side in SIDES)
        apart = max(float((new - old).norm() / old.norm()) for old, new in zip(*results, strict=True))
        times = f"{before[tokens]:.0f} us autotuned, {after[tokens]:.0f} pinned"
        print(f"  {tokens} tokens: {times}, {before[tokens] / after[tokens]:.3f}x; results {apart:.1e} apart")


def report_hybrid(folder, before, after):
    from kexp.results.batch import BatchResult
    from kexp.tuning.program.breakdown import Work
    from kexp.tuning.program.race import ProgramRace
    from kexp.tuning.program.starts import Start

    work = folder / "work"
    print(f"  capture: {sum(path.stat().st_size for path in (work / 'captured').rglob('*')) / 2**30:.2f} GiB")
    table = next(block for block in BatchResult.read(work).findings if "search" in block.get("columns", ()))
    searched = {row[0] for row in table["rows"] if row[2].startswith("nearest") and row[3] not in ("-", 1)}
    heavy = set(before["heavy"])
    print(f"  of {len(heavy)} kernels with over 2%, these got no search: {sorted(heavy - searched) or 'none'}")

    numbers = before["steps"].keys() & after["steps"].keys()
    kinds = [kind.name.lower() for kind in Work]
    means = ({k: fmean(one["steps"][n].get(k, 0) for n in numbers) for k in kinds} for one in (before, after))
    columns = {"torch.profiler": figures_of(*means)}
    functions = {name for one in Start.read(work / "starts" / "capture").records for name in one.functions.values()}
    same = [[Start.read(folder / side)] for side in SIDES]
    own = [[Start.read(path) for path in work.glob(f"starts/{side}_*")] for side in SIDES]
    for record in (record for (start,) in same for record in start.records):
        record.steps = [step for step in record.steps if str(step.number) in numbers]  # later ones only named the GEMMs
    for title, sides in {"kexp, those starts": same, "kexp's own race": own}.items():
        race = ProgramRace(functions, *sides)
        columns[title] = figures_of(
            *(dict(zip(kinds, race.breakdown(s).times_us.values(), strict=True)) for s in sides)
        )
    print(f"{'':32}", *(f"{title:>20}" for title in columns))
    for row in columns["torch.profiler"]:
        print(f"  {row:30}", *(f"{column[row]:20.1%}" for column in columns.values()))


def figures_of(before, after):
    """Returns the shares of an unpinned step and of its kernels' time, and the gains in both."""
    wall, busy = (
        [sum(t for kind, t in side.items() if kind != out) for side in (before, after)] for out in ("", "idle")
    )
    return {
        **{f"{kind}, of a step": time_us / wall[0] for kind, time_us in before.items()},
        **{f"{kind}, of the kernels": time_us / busy[0] for kind, time_us in before.items() if kind != "idle"},
        "gain of a step": wall[0] / wall[1] - 1,
        "gain of its kernels": busy[0] / busy[1] - 1,
    }


def run_case(case, keys, options):
    (folder := options.out.absolute() / case).mkdir(parents=True)  # caches that are there already would not be cold
    os.environ.update(TRITON_CACHE_DIR=str(folder / "triton"), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    is_delta = case in ("delta", "autotuner")
    program = [sys.executable, PROGRAMS / ("gated_delta.py" if is_delta else "hybrid_lm.py")]
    program += arguments(case)
    if case == "autotuner":
        print(f"autotuner: {timed(*program, '--steps', 1):.1f} s")
        return
    seconds = timed(*KEXP, "tune", "--to", folder / "tuned", f"out={folder / 'work'}", *keys, "--", *program)
    print(f"{case}: {seconds:.1f} s all told", flush=True)
    (report_delta if is_delta else report_hybrid)(folder, *confirm(case, folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", help="and keys for kexp tune")
    parser.add_argument("--out", type=Path, default=Path("outputs/capture_proof"))
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if options.measure:
        sys.path.append(str(PROGRAMS))
        options.measure.write_text(json.dumps((measure_delta if "delta" in options.cases else measure_hybrid)(options)))
        sys.exit()
    keys = [word for word in options.cases if "=" in word]
    for case in [word for word in options.cases if word not in keys] or ["delta", "hybrid", "compiled"]:
        run_case(case, keys, options)
