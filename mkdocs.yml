site_name: tf_optim
site_description: Optimizers for TensorFlow and Keras
strict: true
# Links name files, so that the pages can also be read from disk.
use_directory_urls: false

theme:
  font: false
  features:
    - content.code.copy
    - navigation.sections
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
              # The source does not show a named tuple's arguments. The tests check them.
              warn_unknown_params: false
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_"]
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - switching.md
      - finetuning.md
      - embeddings.md
      - choosing.md
      - devices.md
      - saving.md
      - quasi_newton.md
      - keras2.md
  - Look-up:
      - optimizers.md
      - groups.md
      - configuration.md
      - learning_rate.md
      - state.md
      - moving.md
      - benchmarks.md
      - extending.md
      - architecture.md
  - API reference:
      - Overview: reference/index.md
      - reference/functions.md
      - reference/optimizer.md
      - reference/drop_in.md
      - reference/classic.md
      - reference/tables.md
      - reference/newer.md
      - reference/quasi_newton.md
      - reference/schedules.md
      - reference/callbacks.md
      - reference/distribute.md
      - reference/keras2.md
      - reference/ops.md
      - reference/rules.md
