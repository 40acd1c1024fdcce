"""The machine and the process: atomic writes, hardware, memory, the cache folder, errors and checked settings."""
