import os
import sys

# `python -m` puts the working directory first, where any file could stand in for a module that kexp imports.
if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):  # noqa: PTH120
    del sys.path[0]

from kexp.cli.main import main

sys.exit(main())
