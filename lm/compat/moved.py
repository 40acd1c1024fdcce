"""Where the names of earlier releases are now."""

# A released module, and the module that it has become.
MODULES: dict[str, str] = {}

# A module of today, the names that it has lost, and each one's place as MODULE:NAME.
NAMES: dict[str, dict[str, str]] = {}
