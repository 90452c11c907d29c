repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the direction of imports
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, jupyter, toml]
