"""Links between the pages, and the pages that the code names."""

import re
from pathlib import Path

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def leads_somewhere(link, source):
    """Anchors are made as on GitHub."""
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_what_counts_as_a_broken_link(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The run's `gc`\n```sh\n# comment\n```\n[a](#the-runs-gc) [b](a.md) [c](a.md#comment) [d](b.md#x)\n"
    )
    assert [leads_somewhere(link, page) for link in links(page)] == [True, True, False, False]


def test_each_link_leads_to_a_file_and_a_heading():
    assert [(page.name, link) for page in PAGES for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links(PAGES[0])) == set()


def test_each_page_that_the_code_names_is_there():
    code = [*TOP.glob("lean/*.lean"), *(path for top in ("src", "examples", "bench") for path in (TOP / top).rglob("*.py"))]
    named = {link for path in code for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named and [link for link in named if not leads_somewhere(link, PAGES[0])] == []
