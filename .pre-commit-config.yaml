# The checks of .ci/run. They use the tools of the active environment: see docs/contributing.md.
minimum_pre_commit_version: "3.2.0"
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]

repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check
        language: system
        pass_filenames: false
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: lint-imports
        language: system
        pass_filenames: false
      - id: quick-tests
        name: quick tests
        entry: python -m pytest -q -m "not slow"
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
