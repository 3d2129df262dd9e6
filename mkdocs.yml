site_name: sbridge_jax
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/fence_examples.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            merge_init_into_class: true
            heading_level: 3
            members: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - bridges.md
  - tables.md
  - references.md
  - migration.md
  - fates.md
  - inertial.md
  - drift.md
  - generative.md
  - plotting.md
  - saving.md
  - derivatives.md
  - fitting.md
  - compiling.md
  - scale.md
  - failures.md
  - mathematics.md
  - switching.md
  - benchmarks.md
  - api.md
  - architecture.md
