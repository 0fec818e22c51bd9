site_name: easyfl_ext
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Takes the `#:` comment above an attribute as its docstring.
            extensions: [griffe_sphinx]
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Guides:
      - Tutorial: guides/tutorial.md
      - guides/data.md
      - guides/own-model.md
      - guides/tables.md
      - guides/clinical-study.md
      - guides/text.md
      - guides/vision.md
      - guides/writing-an-algorithm.md
      - guides/mixins.md
      - guides/easyfl.md
      - guides/mas.md
      - guides/taskonomy.md
      - guides/molecules.md
      - guides/task-weighting.md
      - guides/different-tasks.md
      - guides/starting-weights.md
      - guides/sgdmf.md
      - guides/privacy.md
      - guides/attacks.md
      - guides/time.md
      - guides/choosing.md
      - guides/sweeps.md
      - guides/trackers.md
      - guides/export.md
      - guides/resilience.md
      - guides/scale.md
      - guides/gpu.md
      - guides/deploy.md
      - guides/flare.md
      - guides/site-security.md
  - Reference:
      - reference/config.md
      - reference/algorithms.md
      - reference/hooks.md
      - reference/conflicts.md
      - reference/privacy.md
      - reference/statistics.md
      - reference/sgdmf.md
      - reference/sweeps.md
      - reference/metrics.md
      - reference/table-files.md
      - reference/storage.md
      - reference/sites.md
      - reference/secure-aggregation.md
      - reference/architecture.md
      - API:
          - reference/api/index.md
          - reference/api/runs.md
          - reference/api/registering.md
          - reference/api/client.md
          - reference/api/server.md
          - reference/api/weights.md
          - reference/api/data.md
          - reference/api/training.md
          - reference/api/algorithms.md
          - reference/api/privacy.md
          - reference/api/messages.md
  - benchmarks.md
