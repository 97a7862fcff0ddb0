site_name: Relive
site_description: Exact replay buffers for any Gymnasium env, with a DQN that you can read
use_directory_urls: false  # So the built pages also work from a folder, with no server.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: material
  font: false  # The site asks no other host for anything.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - footnotes
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Learn:
      - tutorial.md
      - deciding.md
      - untuned.md
      - how-dqn-works.md
      - not-learning.md
      - coming-from.md
  - How to:
      - own-env.md
      - configuration.md
      - runs.md
      - trained-agents.md
      - memory.md
      - extending.md
      - hidden-state.md
      - hindsight.md
      - games.md
      - logged-data.md
      - sweeps.md
      - large-memory.md
      - actors.md
  - Reference:
      - api.md
      - settings.md
      - presets.md
      - results.md
      - speed.md
      - file-formats.md
      - architecture.md
