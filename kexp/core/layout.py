"""The names of a run folder's files."""

import re
from pathlib import Path

DEFAULT_FOLDER = Path("outputs")

EXPERIMENT = "experiment.yaml"
MANIFEST = "run.json"
JOURNAL = "trials.jsonl"
TABLE = "table.json"
SUMMARY = "summary.md"
RESULTS = "results.csv"
HTML = "report.html"
AUTOTUNE = "autotune"
FOLLOW_UPS = ("down",)  # each is the run folder of a job that a table family runs after the main one
INPUTS = "kexp_inputs"  # copies of the user's files, with which the experiment runs on another machine
BATCH = "batch.json"
RACED = "raced"  # the tables with which `kexp tune` raced a program, whatever the verdict
SERVERS = "servers"  # a folder for each config, with its log and its report
REPORT = "report.json"
ANSWERS = "answers.json"  # those of today's server, by which its rivals are checked
READS = "reads.jsonl"
LOG = "worker.log"
LOCK = ".lock"

DATED = "%Y-%m-%dT%H%M%S"
_DATED_NAME = re.compile(r".*\.\d{4}-\d\d-\d\dT\d{6}(-\d+)?")


def is_set_aside(folder: Path, parent: Path) -> bool:
    """Returns whether a folder found under `parent` is, or lies in, a dated copy that a newer run has replaced."""
    return any(_DATED_NAME.fullmatch(part) for part in folder.relative_to(parent).parts)
