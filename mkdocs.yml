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
  - Guides:
      - guides/rollout.md
      - guides/packages.md
      - guides/llm.md
      - guides/jobs.md
      - guides/containers.md
      - guides/fastapi.md
      - guides/errors.md
      - guides/moving.md
      - guides/on-call.md
  - "Reference: protecting":
      - api.md
      - policy.md
      - workers.md
      - guards.md
      - quotas.md
      - adaptive.md
      - http.md
      - drivers.md
      - routes.md
      - parking.md
      - components.md
      - testing.md
  - "Reference: setting up":
      - django.md
      - backends.md
      - flask.md
      - stores.md
  - "Reference: operating":
      - operating.md
      - control-room.md
      - incidents.md
      - rehearsals.md
      - shedding.md
      - history.md
      - monitoring.md
  - Internals:
      - limits.md
      - performance.md
      - fleet.md
      - architecture.md
      - development.md
  - changelog.md
