"""Where the names of earlier releases are now."""

# A released module, and the module that it has become.
MODULES: dict[str, str] = {
    "lm.atomic": "lm.system.atomic",
    "lm.errors": "lm.system.errors",
    "lm.hardware": "lm.system.hardware",
    "lm.memory": "lm.system.memory",
    "lm.schema": "lm.system.schema",
}

# A module of today, the names that it has lost, and each one's place as MODULE:NAME.
NAMES: dict[str, dict[str, str]] = {}
