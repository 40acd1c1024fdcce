"""Keeps every released name working, with a `DeprecationWarning` that says where it is now.

`moved` is the table, and `hook` applies it as modules are imported. The other files have what the present design
no longer needs. Nothing else in wordlm uses an old name.
"""
