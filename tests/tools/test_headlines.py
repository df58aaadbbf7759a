import re

from tools.bench import headlines, pages


def test_the_readme_gives_the_figures_of_the_docs():
    assert f"<!-- bench: headlines -->\n{headlines.text()}\n<!-- end -->" in headlines.README.read_text()


def test_no_table_is_left_empty():
    empty = re.compile(r"<!-- bench: (.*) -->\n<!-- end -->")
    assert [block for page in pages.DOCS.rglob("*.md") for block in empty.findall(page.read_text())] == []
