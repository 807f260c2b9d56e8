site_name: Breakerboard
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also works from the file system.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # It would be loaded from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Get started: index.md
  - tutorial.md
  - setup.md
  - Protecting:
      - workers.md
      - http.md
      - drivers.md
      - calls.md
      - policy.md
      - guards.md
      - overload.md
      - quotas.md
      - parking.md
      - backends.md
      - testing.md
  - Operating:
      - operating.md
      - exposure.md
      - monitoring.md
      - stores.md
      - guides/on-call.md
  - Guides:
      - guides/integrations.md
      - guides/moving.md
  - Reference:
      - api.md
      - performance.md
      - architecture.md
  - changelog.md
