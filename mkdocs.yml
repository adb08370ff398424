site_name: loadstone
theme:
  name: readthedocs
  navigation_depth: 2
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            inherited_members: true
            members_order: source
            docstring_section_style: list
nav:
  - index.md
  - Tutorials:
      - tutorials/fine-tune.md
      - tutorials/preemption.md
  - Guides:
      - Checkpoints:
          - checkpoints.md
          - checkpoint-formats.md
          - converting.md
          - remote.md
      - Runs:
          - runs.md
          - runs-distributed.md
          - runs-trainers.md
          - pickled-runs.md
      - Datasets:
          - datasets.md
          - loader.md
      - Chats:
          - chats.md
          - media.md
      - Fine-tuning data:
          - chat-datasets.md
          - checking.md
          - chat-views.md
          - packing.md
          - trl.md
          - ray.md
      - Moving over:
  - Reference:
      - api.md
      - Python:
          - reference/checkpoints.md
          - reference/runs.md
          - reference/datasets.md
          - reference/chats.md
          - reference/chat-data.md
          - reference/errors.md
      - commands.md
      - run-rules.md
      - models.md
      - chat-rows.md
      - limits.md
      - run-format.md
      - prepared-format.md
  - Explanation:
      - architecture.md
      - security.md
      - glossary.md
      - benchmarks.md
      - testing.md
