"""A `vllm` command that logs which tables it finds, and serves with the paced server.

It is five times as fast with a table that it reads.
MOCK_VLLM may be `deaf`, which reads none, `slow_triton`, `no_hook`, or `either`, where a table cancels MOCK_PACE.
With `compiles`, the first start with some flags says that it compiles, and with `bad_cache` a forced one's next fails.
`--pace-NAME FACTOR` and MOCK_PACE scale its time for a token, and FP8 weights halve it.
`--broken` stops it from starting.
"""

import json
import os
import sys
from itertools import pairwise
from pathlib import Path

words, mode = sys.argv[1:], os.environ.get("MOCK_VLLM")
is_forced = "--moe-backend" in words
folder = os.environ.get("VLLM_TUNED_CONFIG_FOLDER")
files = (
    [path for path in Path(folder).glob("*.json") if is_forced or "--enable-lora" in words or path.name[:2] != "E="]
    if folder
    else []
)
for path in [] if mode == "deaf" else files:
    print(f"INFO Using configuration from {path} for a layer.", flush=True)
print(f"INFO Triton's cache is {os.environ.get('TRITON_CACHE_DIR')}.", flush=True)
graphs = Path(f"graphs_{is_forced}")
if mode in ("compiles", "bad_cache") and not graphs.exists():
    print("INFO Compiling a graph for compile range (1, 8192) takes 16.71 s", flush=True)
    graphs.touch()
elif mode == "bad_cache" and is_forced:
    sys.exit("RuntimeError: the cached graph is damaged")
with Path("started.jsonl").open("a") as started:
    print(json.dumps(words), file=started)
gap_ms = 20 if mode == "slow_triton" and is_forced else 2 if files and mode != "deaf" else 10
gap_ms *= 1 if files and mode == "either" else float(os.environ.get("MOCK_PACE", "1"))
for flag, value in pairwise(words):
    gap_ms *= float(value) if flag.startswith("--pace-") else 0.5 if flag == "--quantization" else 1
    gap_ms *= {"1024": 0.5, "2048": 0.1, "512": 2}.get(value, 1) if flag == "--max-num-batched-tokens" else 1
if "--broken" in words or (mode == "no_hook" and "--scheduler-cls" in words):
    sys.exit("ValueError: no such back end")
server = Path(__file__).with_name("paced_server.py")
os.execv(sys.executable, [sys.executable, server, words[words.index("--port") + 1], "5", str(gap_ms)])
