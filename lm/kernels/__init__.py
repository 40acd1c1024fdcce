"""Compiling, loading and calling the kernels in `csrc/`."""

import torch

from lm.system.errors import UserError

if torch.__version__ < "2.11.0.dev0":  # it compares as a version
    raise UserError(
        f"wordlm needs torch 2.11 or newer, and leaves your {torch.__version__} as it is; "
        "upgrade it to the build that suits your machine, as with `pip install --upgrade torch`"
    )
