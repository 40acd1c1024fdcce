"""The built-in heads, one file each. docs/reference/architectures.md gives their interface.

A saved model holds only the arguments that were given, so a constructor's defaults must never change.
"""

BUILT_IN = {
    "softmax": "lm.model.heads.softmax.Softmax",
    "pointer": "lm.model.heads.pointer.Pointer",
}
