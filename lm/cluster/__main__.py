"""Runs one worker process. `workers.py` starts it, with the arguments of `worker.main`."""

import sys
from pathlib import Path

from lm.cluster import worker

if __name__ == "__main__":
    worker.main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
