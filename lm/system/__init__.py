"""The machine and the process: atomic writes, errors, hardware, memory and the cache folder.

It also has what other folders share about credentials, the environment, imports, start-up, a worker's lifetime, output
files, the package's version and checked settings.
"""
