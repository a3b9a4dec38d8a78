"""Whether an engine can use what is in a table, which row it would use, and whether the table is current."""

import json
from collections.abc import Iterator, Sequence

from kexp.audit.subject import Finding, Level, Subject
from kexp.core.point import spell
from kexp.tables import engines, mla, moe
from kexp.tables.loader import is_for_device

PREFILL = 8192  # the tokens in a chunk, for both engines on an H100
SMALL = 1024  # a config tuned under this many tokens is bound by memory, and prefill is not
POWERS_OF_TWO = (*moe.REQUIRED_KNOBS, "num_warps")
LAUNCH_OPTIONS = ("SPLIT_K", engines.TMA, "num_ctas", "maxnreg")
OTHER_MAKERS = {"waves_per_eu": "amd", "matrix_instr_nonkdim": "amd", "kpack": "amd", "grf_mode": "intel"}


def check_body(subject: Subject, engine: str) -> Iterator[Finding]:
    """kexp forgives much in a file that an engine does not, so this reads it as plainly as they do."""
    try:
        content = json.loads(subject.path.read_bytes().decode())
    except ValueError:
        yield Finding(Level.FAIL, "body", f"{engine} reads only plain UTF-8, with no byte-order mark or comment.")
        return
    if "triton_version" in content and engine == "sglang":
        problems = ["sglang raises on the key triton_version"]
    else:
        content.pop("triton_version", None)
        problems = [
            problem for key, entry in content.items() for problem in _entry_problems(subject, engine, key, entry)
        ]
    if problems:
        yield Finding(
            Level.FAIL, "body", "; ".join(problems[:3]) + f"; and {len(problems) - 3} more" * (len(problems) > 3)
        )
    else:
        yield Finding(Level.OK, "body", f"{len(content)} entries that {engine} can launch")


def _entry_problems(subject: Subject, engine: str, key: str, entry: dict[str, object]) -> Iterator[str]:
    name, vendor = moe.MoeName.parse(subject.path.name), subject.hardware and subject.hardware.vendor
    if not key.strip().isdigit():
        yield f"the key '{key}' is not written as a whole number"
    if "BLOCK_SIZE_M" not in entry and not (engine == "vllm" and name and name.down):
        yield f"entry {key} has no tile sizes"
    elif "BLOCK_SIZE_M" in entry and "GROUP_SIZE_M" not in entry and "grf_mode" not in entry:
        yield f"entry {key} lacks GROUP_SIZE_M"
    for knob, value in entry.items():
        if knob in moe.KNOBS and (type(value) is not int or value < 1):
            yield f"entry {key} has {knob}={value!r}, which is no whole number above 0"
        elif knob in POWERS_OF_TWO and isinstance(value, int) and value & (value - 1):
            yield f"entry {key} has {knob}={value}, which is no power of two"
        elif knob in OTHER_MAKERS and vendor not in (None, OTHER_MAKERS[knob]):
            yield f"entry {key} has {knob}, which Triton refuses on this GPU"
        elif knob not in (*moe.KNOBS, *LAUNCH_OPTIONS, *OTHER_MAKERS) or (knob == "SPLIT_K" and engine == "sglang"):
            yield f"entry {key} has {knob}, and every key becomes an argument of the launch"
    step, blocks = entry.get("BLOCK_SIZE_K"), name and name.block_shape
    if engine == "sglang" and blocks and blocks[0] and type(step) is int and step > 0 and blocks[1] % step:
        yield f"entry {key} has BLOCK_SIZE_K={step} over blocks of {blocks[1]}, which sglang computes wrongly"


def check_rows(subject: Subject, tokens: Sequence[int]) -> Iterator[Finding]:
    table = subject.table
    for M in tokens or (1, PREFILL):
        match = table.lookup(M=M)
        yield Finding(Level.NOTE, "row", f"{M} tokens get row {match.case['M']}: {spell(match.config)}")
    if (largest := max(entry.case["M"] for entry in table.entries)) < SMALL:
        text = (
            f"it stops at {largest} tokens, so a prefill chunk of {PREFILL:,} gets a decode config. Tune larger sizes."
        )
        yield Finding(Level.WARN, "prefill", text)


def check_triton(subject: Subject) -> Iterator[Finding]:
    tuned_with = str(subject.table.provenance.get("triton") or "").partition("+")[0]
    if not tuned_with:
        yield Finding(Level.NOTE, "triton", "it does not say which Triton it was tuned with")
    elif tuned_with == subject.triton:
        yield Finding(Level.OK, "triton", f"it was tuned with this Triton, {tuned_with}")
    else:
        yield Finding(Level.WARN, "triton", f"it was tuned with Triton {tuned_with}, and this is {subject.triton}")


def check_other_table(subject: Subject) -> Iterator[Finding]:
    """A table of kexp's own, or an MLA table."""
    facts, device = subject.table.provenance, subject.hardware and subject.hardware.device_name
    if facts.get("timer") == "interpreter":
        yield Finding(Level.FAIL, "device", "it was timed in Triton's interpreter, and says nothing of any GPU")
    elif device and facts.get("device") and not is_for_device(subject.table, device):
        yield Finding(Level.FAIL, "device", f"it was tuned on {facts['device']}, and this is {device}")
    if "kernel" in facts:
        yield Finding(Level.NOTE, "name", "kexp.load_table reads it. For an engine, export it.")
    elif not mla.MlaName.parse(subject.path.name):
        yield Finding(Level.FAIL, "name", f"the MLA reader asks only for names like {mla.DEFAULT_FILE}")
    elif (keys := [tuple(entry.case.values()) for entry in subject.table.entries]) != sorted(keys):
        yield Finding(Level.WARN, "body", "its keys do not ascend, which kexp forgives and vLLM's fork does not")
    else:
        yield Finding(Level.OK, "body", f"{len(keys)} entries, in order")
