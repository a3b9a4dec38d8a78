"""What a table costs a server: `import kexp` with a first lookup, and a repeated lookup. Needs no GPU."""

import subprocess
import sys
import timeit
from pathlib import Path
from statistics import median

import kexp

TABLE = Path(__file__).resolve().parents[1] / "tests" / "data" / "format_1" / "run" / "table.json"
FIRST = f"""
import time
started = time.perf_counter()
import kexp
kexp.load_table({str(TABLE)!r}).lookup(M=100)
print(time.perf_counter() - started)
"""


def main() -> None:
    command = [sys.executable, "-W", "ignore", "-c", FIRST]
    first_s = median(float(subprocess.check_output(command)) for _ in range(15))
    timer = timeit.Timer("table.lookup(M=100).config", globals={"table": kexp.load_table(TABLE)})
    print(f"import and first lookup: {first_s * 1e3:.0f} ms (median of 15 processes)")
    print(f"repeated lookup: {median(timer.repeat(7, 10**5)) / 10**5 * 1e6:.2f} us (median of 7 loops)")


if __name__ == "__main__":
    main()
