site_name: lens_probes
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Tasks:
      - own-data.md
      - lens.md
      - heads.md
      - pruning.md
      - evaluation.md
      - compare.md
      - pathways.md
      - studies.md
      - recipes.md
  - Reference:
      - data.md
      - results.md
      - methods.md
      - models.md
      - limits.md
      - formats.md
      - api.md
  - Figures:
      - fidelity.md
      - intervals.md
      - speed.md
      - large-models.md
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            docstring_options: { warn_missing_types: false }
validation:
  anchors: warn
  omitted_files: warn
