"""The manual's lists, links and quotations agree with the code."""

import ast
import pkgutil
import re

import pytest

from lm.rnn.cells import BUILT_IN
from lm.training import LanguageModelModule
from lm.training.trainer_options import REFUSED
from scripts.write_reference import api_page, commands_page
from tests.support import ROOT

PAGES = sorted(ROOT.glob("docs/**/*.md"))


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize(("name", "written"), [("api.md", api_page), ("commands.md", commands_page)])
def test_the_reference_is_what_the_code_says(name, written):
    assert page(f"reference/{name}") == written(), "run `make docs`"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*\.md)", (ROOT / "README.md").read_text()))
    assert {ROOT / name for name in linked} == set(PAGES)


def test_the_sites_menu_has_every_page():
    listed = re.findall(r"docs/\S+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(ROOT / name for name in listed) == PAGES


def test_the_readme_the_tutorial_and_the_guides_stay_short():
    pages = [ROOT / "README.md", ROOT / "docs/install.md", ROOT / "docs/tutorial.md", *ROOT.glob("docs/guides/*.md")]
    assert sum(len(path.read_text().split()) for path in pages) <= 12_000


def test_every_built_in_cell_is_listed():
    assert set(BUILT_IN) <= set(re.findall(r"^\| `(\w+)`", page("reference/cells.md"), re.M))


def test_every_refused_trainer_argument_is_listed_with_its_reason():
    for key, reason in REFUSED.items():
        assert f"| {key} | {reason} |" in page("reference/training.md").replace("`", "")


def test_the_names_on_the_page_for_trainers_exist(run):
    text = page("reference/lightning.md")
    for name in re.findall(r"`(lm\.[\w.]+)", text):
        assert pkgutil.resolve_name(name)
    module = LanguageModelModule.load_from_checkpoint(run / "checkpoints/last.ckpt")
    assert set(re.findall(r"`module\.(\w+)", text)) <= set(dir(module))


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("lm/**/*.py")]
    strings = [str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    messages = "\n".join([*strings, (ROOT / "scripts/make-venv").read_text()])
    headings = " ".join(re.findall(r"^### (.*)", page("troubleshooting.md"), re.M))
    not_ours = {"No module named", "no matches found"}
    assert [
        quote for quote in re.findall(r"`(.*?)`", headings) if quote not in messages and quote not in not_ours
    ] == []


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_in_plain_markdown():
    for path in [*ROOT.glob("*.md"), ROOT / "outputs/README.md", *PAGES]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name}: {file}"
            assert not anchor or anchor in anchors_of(target), f"{path.name}: {file}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    sources = [path for pattern in ("lm/**/*.py", "callbacks/*.py", "conf/**/*.yaml") for path in ROOT.glob(pattern)]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and {ROOT / name for name in named} <= set(PAGES)
