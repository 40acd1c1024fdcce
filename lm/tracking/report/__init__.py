"""`compare --html`: `page` writes a report in one file, from runs that `anonymous` has cleared of the user's paths."""
