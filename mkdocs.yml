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
  - tutorial.md
  - Check the data:
      - checking.md
      - chat-rows.md
      - chat-datasets.md
      - datasets.md
  - Train:
      - chats.md
      - media.md
      - models.md
      - trl.md
      - loader.md
      - streams.md
      - packing.md
      - preparing.md
  - Survive preemption:
      - runs.md
      - runs-trainers.md
      - runs-distributed.md
  - Export and serve:
      - exporting.md
      - checkpoints.md
      - security.md
      - remote.md
  - Look up:
      - Python:
          - api.md
          - reference/checkpoints.md
          - reference/runs.md
          - reference/datasets.md
          - reference/chats.md
          - reference/chat-data.md
          - reference/errors.md
      - commands.md
      - checkpoint-formats.md
      - run-format.md
      - limits.md
      - benchmarks.md
      - architecture.md
