"""The fields, conf/config.yaml, `--help` and the table in the docs all have the same keys."""

from lm.runs.key_table import FILE
from lm.settings.keys import configured_values, declared_keys, key_table, settings_page
from tests.support import ROOT, finish, start

SET_BY_GROUPS = {"backend", "callbacks"}


def test_every_key_has_a_field_with_its_meaning_and_a_value():
    assert set(configured_values()) == set(declared_keys()) - SET_BY_GROUPS


def test_the_table_in_the_docs_and_the_table_of_keys_are_those_of_the_fields():
    assert (ROOT / "docs/reference/settings.md").read_text() == settings_page(), "run `make docs`"
    assert FILE.read_text() == key_table(), "run `make docs`"


def test_the_help_shows_the_groups_and_every_key_without_waiting_for_torch():
    text, imports = finish(start("-X", "importtime", "train.py", "--help"))
    assert "cudnn, fused, unrolled" in text
    shown = {line.strip().partition(":")[0] for line in text.splitlines()}
    assert {name.rpartition(".")[2] for name in declared_keys()} <= shown
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "hydra" in imported and "torch" not in imported
