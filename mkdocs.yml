# The site's settings, for Zensical.
# `make site` copies the pages to build/pages first, so that the README and the changelog are among them.
site_name: wordlm
docs_dir: build/pages
site_dir: build/site

theme:
  font: false  # The pages then load nothing from other servers.
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: README.md
  - docs/install.md
  - docs/tutorial.md
  - Training:
      - docs/guides/training.md
      - docs/guides/own-text.md
      - docs/guides/large-corpus.md
      - docs/guides/tasks.md
      - docs/guides/watching.md
      - docs/guides/resuming.md
      - docs/guides/sweeps.md
      - docs/guides/studies.md
      - docs/guides/machines.md
  - Using a model:
      - docs/guides/using.md
      - docs/guides/surprisal.md
      - docs/guides/grammar.md
      - docs/guides/speech.md
      - docs/guides/sharing.md
  - Your own code:
      - docs/guides/cells.md
      - docs/guides/architectures.md
      - docs/guides/heads.md
      - docs/guides/extending.md
      - docs/guides/python.md
  - docs/results.md
  - docs/performance.md
  - docs/troubleshooting.md
  - docs/glossary.md
  - Reference:
      - docs/reference/settings.md
      - docs/reference/commands.md
      - docs/reference/api.md
      - docs/reference/files.md
      - docs/reference/metrics.md
      - docs/reference/training.md
      - docs/reference/text.md
      - docs/reference/tasks.md
      - docs/reference/logging.md
      - docs/reference/runs.md
      - docs/reference/comparing.md
      - docs/reference/searches.md
      - docs/reference/machines.md
      - docs/reference/scoring.md
      - docs/reference/exports.md
      - docs/reference/cells.md
      - docs/reference/architectures.md
      - docs/reference/layers.md
      - docs/reference/lightning.md
  - Development:
      - CONTRIBUTING.md
      - docs/development/internals.md
      - docs/development/checks.md
  - CHANGELOG.md
