"""The wall time of a whole command, from an empty Triton cache and into a new run folder.

python benchmarks/wall_time.py kernel=fused_moe model=mixtral_8x7b model.tp=4
"""

import sys

from common import cold_run

if __name__ == "__main__":
    print(f"Wall time: {cold_run(*sys.argv[1:], 'fresh=true'):.1f} s")
