"""The keys that say how a config is compiled, checked and timed."""

import math
from typing import Any

from kexp.core import events
from kexp.core.experiment import Hardware, Method
from kexp.core.fields import Fields
from kexp.core.point import without_none
from kexp.core.stats import UNMEASURED_STARTS

SERVING_KEYS = ("max_rounds", "max_starts", "clear_gain")
TIMING_KEYS = ("cache", "warmup_rounds", "rounds", "repeats", "average", "clock_mhz", *SERVING_KEYS)
CHECK_KEYS = ("rtol", "atol", "compare", "stress", "prompts", "seconds", "max_len", "task")
TIMEOUT_KEYS = ("compile_s", "derived_compile_s", "run_s", "start_s")
AVERAGES = ("median", "mean", "none")


def parse_method(root: Fields, hardware: Hardware) -> Method:
    check, timeout = root.section("check", CHECK_KEYS), root.section("timeout", TIMEOUT_KEYS)
    timing = root.section("timing", TIMING_KEYS)
    timeout.require("compile_s", "run_s")
    repeats = timing.integer("repeats") or 1
    if repeats > 1 and hardware.is_interpreter:
        events.note("timing.repeats is ignored in Triton's interpreter, whose times mean nothing")
    if (clear_gain := timing.number("clear_gain") or Method.clear_gain) < UNMEASURED_STARTS:
        raise timing.refuse("clear_gain", f"at least {UNMEASURED_STARTS}, the margin of a server that starts once")
    return Method(
        timing.choice("cache", ("cold", "warm")) == "cold",
        check.number("rtol", allow_zero=True),
        check.number("atol", allow_zero=True),
        timeout.number("compile_s") or math.inf,
        timeout.number("run_s") or math.inf,
        root.section("compile", ["workers"]).integer("workers"),
        timing.integer("warmup_rounds", least=0) or 0,
        timing.integer("rounds"),
        1 if hardware.is_interpreter else repeats,
        timing.choice("average", AVERAGES) == "mean",
        timeout.number("start_s") or math.inf,
        check.text("compare"),
        check.text("stress"),
        timing.integer("max_rounds") or Method.max_rounds,
        timing.integer("max_starts") or Method.max_starts,
        clear_gain,
        timeout.number("derived_compile_s") or math.inf,
    )


def reporting(root: Fields) -> dict[str, Any]:
    """Returns the timing keys that change only how times are shown."""
    timing = root.section("timing", TIMING_KEYS)
    return without_none(
        {"clock_mhz": timing.number("clock_mhz"), "average": "none" if timing.get("average") == "none" else None}
    )
