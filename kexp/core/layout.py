"""The names of a run folder's files."""

import re
from pathlib import Path

EXPERIMENT = "experiment.yaml"
MANIFEST = "run.json"
JOURNAL = "trials.jsonl"
TABLE = "table.json"
SUMMARY = "summary.md"
RESULTS = "results.csv"
AUTOTUNE = "autotune"
DOWN = "down"  # a run folder of its own, for the second GEMM of an MoE layer
SUITE = "suite.json"
SERVERS = "servers"  # a folder for each config, with its log and its report
REPORT = "report.json"
LOG = "worker.log"
LOCK = ".lock"

DATED = "%Y-%m-%dT%H%M%S"
_DATED_NAME = re.compile(r".*\.\d{4}-\d\d-\d\dT\d{6}(-\d+)?")


def is_set_aside(folder: Path, parent: Path) -> bool:
    """Whether a folder found under `parent` is, or lies in, a dated copy that a newer run has replaced."""
    return any(_DATED_NAME.fullmatch(part) for part in folder.relative_to(parent).parts)
