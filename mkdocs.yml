site_name: keras-rnnbook
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks.py]
extra_css: [site.css]
exclude_docs: "*.py"

theme:
  name: material
  font: false  # no request to another host
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    primary: blue grey

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            group_by_category: false
            members_order: source
            heading_level: 2
            line_length: 96
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: README.md
  - Tutorials:
      - tutorials/stream.md
      - tutorials/online.md
      - tutorials/plant.md
  - How-to guides:
      - guides/convert.md
      - guides/train.md
      - guides/stream.md
      - guides/speech.md
      - guides/online.md
      - guides/tables.md
      - guides/plants.md
      - guides/export.md
      - guides/c.md
      - guides/clients.md
      - guides/cells.md
  - Concepts:
      - concepts/networks.md
      - concepts/gradients.md
      - concepts/masks.md
      - concepts/streams.md
  - Reference:
      - reference/training.md
      - reference/layers.md
      - reference/cells.md
      - reference/tasks.md
      - reference/streams.md
      - reference/plants.md
      - reference/export.md
  - About:
      - limits.md
      - results.md
      - performance.md
      - CHANGELOG.md
      - architecture.md
