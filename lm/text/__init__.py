"""From files to lines: decoding, tables and prose; and from rows to printed tables."""
