"""The reference pages cover every public name, and are what their script writes today."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[1] / "docs" / "reference"


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("transformers")  # for the page of `hf`
    return runpy.run_path(str(FOLDER / "generate.py"))


def test_every_public_name_has_a_docstring(script):
    undocumented = []
    for module in script["public_modules"]():
        for entry in script["entries"](module):
            methods = [member for member in entry.members if member.signature]
            undocumented += [f"{module.__name__}: {e.name}" for e in (entry, *methods) if not e.doc]
    assert not undocumented


def test_the_pages_are_up_to_date(script):
    stored = {page.name: page.read_text(encoding="utf-8") for page in FOLDER.glob("*.md")}
    fresh = script["pages"]()
    stale = sorted(name for name in stored | fresh if stored.get(name) != fresh.get(name))
    assert not stale, "run `python docs/reference/generate.py`"
