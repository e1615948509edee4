import re

import pytest

from docs.manual import PAGES, prose, sections


def anchors(path):
    (page,) = (name for name in PAGES if PAGES[name] == path.resolve())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in sections(page)}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', prose(page)):
        path, _, anchor = link.partition("#")
        target = PAGES[page].parent / path if path else PAGES[page]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((?:docs/)?((?:reference/)?[\w-]+\.md)\)", sections("README.md")["Manual"])
    assert set(listed) == PAGES.keys() - {"README.md"}
