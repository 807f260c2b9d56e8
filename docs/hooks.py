"""Make the README and the changelog pages of the site, with links that work in both places."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    for source, page in PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **context):
    for source, page in PAGES.items():
        markdown = markdown.replace(f"../{source}", page).replace(f"]({source}", f"]({page}")
    return markdown
