import sys

from kexp.cli.main import main

sys.exit(main())
