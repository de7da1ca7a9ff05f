"""`python -m pipeflow` is the `pipeflow` command."""

import sys

from pipeflow.cli import main

if __name__ == "__main__":
    sys.exit(main())
