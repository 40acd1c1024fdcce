"""The entry point of the processes that `processes.worker_processes` starts."""

import json
import sys
from pathlib import Path

from lm.launch.cells import confirm_saved_cell
from lm.launch.run import train
from lm.launch.signals import Interrupted
from lm.system.errors import explain

if __name__ == "__main__":
    try:
        folder = Path(sys.argv[1])
        settings = json.loads(sys.argv[2])
        model = settings["model"]
        if model.get("cell_equations") is None:  # then the user has named the cell to the first process
            confirm_saved_cell(model, model["cell"], folder)
        train(settings, folder)
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except Exception as error:
        if explain(error) is None:
            raise
        sys.exit(1)  # the first process meets the same error, and reports it
