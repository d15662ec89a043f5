"""The examples in the docs run, and every link and file name in them leads somewhere."""

import re
from pathlib import Path

import pytest
import torch

import blockscale as bs

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
#: What no CPU can stand in for.
NEEDS_A_GPU = re.compile(r"torch\.cuda\.(?!is_available)|_scaled_mm")


def read(path):
    return path.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.M | re.S)


def _cases():
    """The reference shows signatures, and the pages for contributors show parts of the source."""
    for page in PAGES:
        if page.parent.name == "reference" or page.stem in ("CONTRIBUTING", "architecture"):
            continue
        needs = [bool(NEEDS_A_GPU.search(example)) for example in examples(page)]
        if not all(needs):
            marks = () if page.stem == "quickstart" else pytest.mark.slow
            yield pytest.param(page, "cpu", id=page.stem, marks=marks)
        if any(needs):
            yield pytest.param(page, "cuda", id=f"{page.stem}-cuda", marks=pytest.mark.cuda)


def convert_a_model(destination):
    transformers = pytest.importorskip("transformers")
    (sample,) = ROOT.glob("tests/data/**/original-llama-bf16")
    config = transformers.AutoConfig.from_pretrained(sample)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("original")
    bs.checkpoint.convert("original", destination, "nvfp4")


@pytest.mark.filterwarnings("ignore:the recipe .* is emulated")
@pytest.mark.parametrize(("page", "where"), list(_cases()))
def test_the_examples_of_a_page_run_in_order(page, where, one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "from transformers" in "".join(examples(page)):
        pytest.importorskip("transformers")
    if re.search('"(smol-nvfp4|original)"', "".join(examples(page))):
        convert_a_model("smol-nvfp4")
    namespace = {"torch": torch, "bs": bs}
    for example in examples(page):
        if where == "cuda" or not NEEDS_A_GPU.search(example):
            exec(compile(example.replace('"cuda"', f'"{where}"'), page.name, "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", read(page), flags=re.S)
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)} links to {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_files_that_the_manual_names_exist():
    pattern = r"(?<![\w/])(?:src|tests|benchmarks|examples|sweeps)/[\w/]+\.py"
    manual = [page for page in PAGES if page.stem != "CONTRIBUTING"]  # which names files to add
    named = {path for page in manual for path in re.findall(pattern, read(page))}
    assert not [path for path in named if not (ROOT / path).exists()]


def test_the_pages_that_the_code_names_exist():
    missing = [
        f"{file.relative_to(ROOT)} names {path}"
        for folder in ("src", "tests", "benchmarks", "examples", "sweeps")
        for file in (ROOT / folder).rglob("*.py")
        for path in re.findall(r"(?<![\w/])docs/[\w/]+\.(?:md|svg)", read(file))
        if not (ROOT / path).exists()
    ]
    assert not missing, "\n".join(missing)
