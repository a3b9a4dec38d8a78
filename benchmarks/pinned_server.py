"""What pinning a server's own Triton kernels gains: capture under load, tune, and race with the answers checked.

python benchmarks/pinned_server.py --out DIR [--seconds N] [key=value ...] -- vllm serve MODEL FLAGS...

Llama needs --attention-backend TRITON_ATTN, and a gated-delta hybrid --gdn-prefill-backend triton. The keys are those
of a serving experiment. Answers are checked only where the model has weights: random_hybrid.py writes a hybrid that
has. Each stage is an ordinary experiment in DIR, and a capture or a tuning that is there already is kept.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import yaml

from kexp.capture.wrapper import wrapper_environment
from kexp.config.interpolation import as_literal
from kexp.pinning.folder import Misses

KEXP = [sys.executable, "-m", "kexp"]
LOAD = {"workload": {"samples": 64, "input_len": 512, "output_len": 64}, "cases": {"concurrency": [16]}}
BRIEFLY = ("workload.samples=16", "timing.rounds=1", "check.prompts=0")  # a server is slow under capture


def serve(name, command, options, variants, *keys):
    """Measures a server for each variant, which is a name and its variables. The first is the incumbent."""
    knobs = {variable: {"env": variable} for variables in variants.values() for variable in variables}
    knobs["kernels"] = {"flags": {variant: [] for variant in variants}, "implies": variants}
    content = {
        "engine": {"name": "vllm", "command": command, "needs": None, "knobs": knobs},
        "model": {"config": command[command.index("serve") + 1]},
        "space": {"knobs": {"kernels": list(variants)}},
        **LOAD,
    }
    (file := options.out / f"{name}.yaml").write_text(yaml.safe_dump(as_literal(content), sort_keys=False))
    subprocess.run([*KEXP, "run", file, f"out={options.out / name}", "fresh=true", *options.keys, *keys], check=True)


def race(command, options):
    (misses := options.out / "misses.jsonl").write_text("")
    variables = wrapper_environment(pin=options.out / "tuned", strict=False, misses=misses)
    serve("race", command, options, {"today": {}, "pinned": variables})
    if not Misses(misses).has_pinned:
        sys.exit("The pinned server launched no kernel that has a table, so the race says nothing.")
    print(*Misses(misses).lines(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default="outputs/pinned_server")
    parser.add_argument("--seconds", default="null", help="the budget of each kernel, beside its 32 derived configs")
    end = sys.argv.index("--") if "--" in sys.argv else parser.error("give the server's command after --")
    options, command = parser.parse_intermixed_args(sys.argv[1:end]), sys.argv[end + 1 :]
    options.out.mkdir(parents=True, exist_ok=True)
    captured, tuned = options.out / "captured", options.out / "tuned"
    if not any(captured.glob("*.yaml")):
        capturing = [*KEXP, "capture", "--to", str(captured), "--", *command]
        serve("load", capturing, options, {"captured": {}}, *BRIEFLY)
    if not (tuned / "summary.md").exists():
        hardware = [key for key in options.keys if key.startswith(("hardware=", "tracking."))]
        subprocess.run([*KEXP, "run", captured, f"out={tuned}", f"budget.seconds={options.seconds}", *hardware])
    race(command, options)
