"""Keeps every released name working, with a `DeprecationWarning` that says where it is now.

`moved` is the table, and `hook` applies it as modules are imported. `training` has the classes whose jobs others have
taken over. Nothing else in wordlm uses an old name.
"""
