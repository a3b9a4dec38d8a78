"""`kexp tune -- PROGRAM` from an empty cache, confirmed with torch.profiler. Needs a GPU, fla-core and liger-kernel.

python benchmarks/capture_proof.py [delta] [hybrid] [compiled] [autotuner] --out DIR [key=value ...]

delta       the gated delta rule, tuned at 8,192 tokens, and then timed pinned and unpinned at three sizes
hybrid      experiments/capture/hybrid_lm.py: the capture's size, the kernels searched, the breakdown and the gain
compiled    the same under torch.compile
autotuner   the time of the gated delta rule's first step with Triton's autotuner alone

The confirmation shares no code with kexp's profile: a GEMM is what aten's products launch, and a Triton kernel is what
Triton's cache holds.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "experiments" / "capture"
KEXP = [sys.executable, "-m", "kexp"]
PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
WARMUP, REPEATS = 3, 30


def kernel_times(steps, with_host=False):
    """Returns each kernel's microseconds over these steps, the time that they span, and the profiler's events."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    on_gpu = torch.cuda.is_available()  # without one, the script can still be rehearsed on a tiny program
    activities = [ProfilerActivity.CUDA] * on_gpu + [ProfilerActivity.CPU] * (with_host or not on_gpu)
    with profile(activities=activities) as profiler:
        for step in steps:
            step()
    device, times = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU, Counter()
    kernels = [one for one in profiler.events() if one.device_type == device and not one.is_user_annotation]
    for kernel in kernels:
        times[kernel.name] += kernel.time_range.elapsed_us()
    return times, max(k.time_range.end for k in kernels) - min(k.time_range.start for k in kernels), profiler.events()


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
        figures[tokens] = sum(kernel_times(steps)[0].values()) / REPEATS
    return figures


def measure_hybrid(options):
    """Times the steps that kexp does, once each batch has been seen, and tells the kernels apart by their origin."""
    import hybrid_lm as program

    settings = program.parse(arguments(options.cases[0]))
    step = program.trainer(settings)
    steps = [lambda number=number: step(number) for number in range(settings.steps)]
    for one in steps:
        one()
    steps = steps[WARMUP:]
    times, wall_us, _ = kernel_times(steps)
    gemms = {k.name for event in kernel_times(steps, True)[2] if event.name in PRODUCTS for k in event.kernels}
    compiled = {path.stem for path in Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.ttir")}
    shares, triton = Counter(idle=1 - times.total() / wall_us), Counter()
    for name, time_us in times.items():
        kind = "inductor" if name.startswith("triton_") else "triton" if name in compiled else "other"
        shares["gemm" if name in gemms and not name.startswith("Mem") else kind] += time_us / wall_us
        if kind == "triton":
            triton[re.sub(r"_\d+$", "", name)] += time_us
    per_step = {"wall_us": wall_us / len(steps), "busy_us": times.total() / len(steps)}
    return per_step | {"shares": shares, "triton": {name: us / triton.total() for name, us in triton.items()}}


def arguments(case):
    return ["--tokens", "8192", *(["--compile"] if case == "compiled" else [])]


def timed(*command):
    started = time.monotonic()
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=False)
    return time.monotonic() - started


def confirm(case, folder):
    """Returns the measurements of the unpinned program and of the pinned."""
    for side, wrapper in {"unpinned": [], "pinned": [*KEXP, "pin", folder / "work" / "raced", "--"]}.items():
        timed(*wrapper, sys.executable, __file__, case, "--measure", folder / side)
        yield json.loads((folder / side).read_text())


def report_delta(folder, before, after):
    import torch

    for tokens in before:
        results = (torch.load(folder / f"{side}.{tokens}.pt") for side in ("unpinned", "pinned"))
        apart = max(float((new - old).norm() / old.norm()) for old, new in zip(*results, strict=True))
        times = f"{before[tokens]:.0f} us autotuned, {after[tokens]:.0f} pinned"
        print(f"  {tokens} tokens: {times}, {before[tokens] / after[tokens]:.3f}x; results {apart:.1e} apart")


def report_hybrid(folder, before, after):
    from kexp.results.batch import BatchResult
    from kexp.tuning.program.race import ProgramRace
    from kexp.tuning.program.starts import Start

    work = folder / "work"
    print(f"  capture: {sum(path.stat().st_size for path in (work / 'captured').rglob('*')) / 2**30:.2f} GiB")
    table = next(block for block in BatchResult.read(work).findings if "search" in block.get("columns", ()))
    searched = {row[0] for row in table["rows"] if row[2].startswith("nearest") and row[3] not in ("-", 1)}
    heavy = {name for name, share in before["triton"].items() if share > 0.02}
    print(f"  of {len(heavy)} kernels with over 2%, these got no search: {sorted(heavy - searched) or 'none'}")

    functions = {name for one in Start.read(work / "starts" / "capture").records for name in one.functions.values()}
    sides = ([Start.read(path) for path in sorted(work.glob(f"starts/{side}_*"))] for side in ("unpinned", "pinned"))
    race = ProgramRace(functions, *sides)
    step, old, new = map(race.breakdown, (race.unpinned[:1], race.unpinned, race.pinned))
    for kind, time_us in step.times_us.items():
        theirs = before["shares"].get(kind.name.lower(), 0)
        print(f"  {kind}: {time_us / step.wall_us:.1%} by kexp, {theirs:.1%} by torch.profiler")
        if kind.name != "IDLE":  # idle time follows the host, which differs from one start to the next
            busy = 1 - before["shares"]["idle"]
            print(f"    of the kernels' time: {time_us / step.busy_us:.1%} and {theirs / busy:.1%}")
    for title, figure in {"a step": "wall_us", "its kernels": "busy_us"}.items():
        own, theirs = getattr(old, figure) / getattr(new, figure), before[figure] / after[figure]
        print(f"  gain of {title}: {own:.3f}x by kexp, {theirs:.3f}x by torch.profiler")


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
