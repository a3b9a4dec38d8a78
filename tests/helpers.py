"""What the tests share: the real command line, and readers of what it writes."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import yaml

from kexp.core.constraints import Constraint

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
RECORDINGS = ROOT / "benchmarks" / "recordings"
MIXTRAL = RECORDINGS / "moe_mixtral_tp4.csv.gz"
COMMAND = [sys.executable, "-m", "kexp"]
QUIET = "tracking.enabled=false"
ON_CPU = ("hardware=cpu", QUIET)

# The fields of a config.json that matter, with Qwen3-235B-FP8's figures.
QWEN_FP8 = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 94,
    "vocab_size": 151936,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}

# What each mode of data/faulty.py deserves.
STATUSES = {
    "default": "ok",
    "best": "ok",
    "abort": "crashed",
    "half": "wrong",
    "segfault": "crashed",
    "in_place": "ok",
    "exit": "error",
    "hang": "timeout",
    "kept": "ok",
    "kept_half": "wrong",
    "raise": "error",
    "memory": "out_of_resources",
    "leak": "ok",
    "wrong": "wrong",
    "nan": "wrong",
    "uncompilable": "compile_error",
}


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**inherited, "PYTHONPATH": path, **extra}


def load(path):
    """A fresh copy of the module in a file."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def kexp(*words, expect=0, **env):
    """Run the real command in the working directory."""
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, env=environment(**env))
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def python(code, **env):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment(**env))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_yaml(path, **content):
    Path(path).write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def write_kernel(code):
    """As own.py, beside the `steady` that it may import."""
    shutil.copy(DATA / "steady.py", ".")
    Path("own.py").write_text(code)


def write_json(path, **content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return path


def faulty_experiment(modes, sizes=(16,), **more):
    return write_yaml(
        "faulty.yaml",
        kernel={"source": str(DATA / "faulty.py")},
        cases={"n": list(sizes)},
        space={"knobs": {"mode": list(modes)}, "default": {"mode": next(iter(modes))}},
        strategy={"name": "list", "configs": [{"mode": mode} for mode in modes]},
        **more,
    )


def trials(folder, phase="search"):
    records = map(json.loads, Path(folder, "trials.jsonl").read_text().splitlines())
    return [record for record in records if phase in (None, record["phase"])]


def table(folder):
    return json.loads(Path(folder, "table.json").read_text())


def relabel(*folders):
    """Pass runs off as an H100's, since nothing else may be exported for an engine."""
    for path in (Path(folder, "run.json") for folder in folders):
        manifest = json.loads(path.read_text())
        manifest["provenance"]["device"] = "NVIDIA H100 80GB HBM3"
        write_json(path, **manifest | {"timer": "gpu"})


def mlflow_client(file):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{Path(file).absolute()}")


def wait_for_no_process_in(folder):
    """The other processes that still work in this folder after a minute."""
    for _ in range(600):
        left = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cwd").readlink() == folder and os.getpid() not in (int(process.name), _parent(process)):
                    left.append((process / "cmdline").read_text())
        if not left:
            break
        time.sleep(0.1)
    return left


def _parent(process):
    return int((process / "stat").read_text().rpartition(")")[2].split()[1])


def lever_flags(engine, release="999"):
    """The flags of every value of those of an engine's levers that are for this release, whatever else they need."""
    levers = yaml.safe_load((ROOT / "conf/engine" / f"{engine}.yaml").read_text())["levers"]
    facts = {"release": tuple(map(int, release.split(".")[:3]))}
    return [
        [re.sub("{(tp|streams)}", "2", str(word).replace("{value}", str(value))) for word in lever["flags"]]
        for lever in levers.values()
        if "flags" in lever
        if all(Constraint(one).holds(facts) for one in re.findall(r"release \S+ \[.*?]", lever.get("when", "")))
        for value in lever.get("values") or ["draft"]
    ]
