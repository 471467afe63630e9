# `make docs` builds the manual into build/site. The site fetches nothing from other hosts.
site_name: samerun
site_description: The same training run on any number of workers.
site_dir: build/site
use_directory_urls: false # So that the pages also open straight from the disk.
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light mode }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # Read the source, so that no framework has to be installed.
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "^__(iter|len|getitem)__$"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Examples:
      - examples.md
      - examples/augmentation.md
      - examples/fairness.md
      - examples/eeg.md
      - examples/correlator.md
  - Guides:
      - Getting started:
          - guides/migrating.md
          - guides/audit.md
      - Data:
          - guides/data/loading.md
          - guides/data/randomness.md
          - guides/data/workers.md
          - guides/data/files.md
          - guides/data/remote.md
          - guides/data/subsets.md
          - guides/data/caching.md
          - guides/data/packing.md
          - guides/data/saving.md
          - guides/data/mixing.md
          - guides/data/sampling.md
          - guides/data/changing.md
          - guides/data/streams.md
      - Training:
          - Train with Run: guides/training/run.md
          - guides/training/metrics.md
          - guides/training/checkpoints.md
          - guides/training/steering.md
          - guides/training/mirrors.md
          - guides/training/losses.md
          - guides/training/sharding.md
          - Plan the memory: guides/training/planner.md
          - guides/training/replicas.md
          - guides/training/predict.md
          - guides/training/sweeps.md
          - guides/training/debugging.md
      - Clusters:
          - guides/clusters/launch.md
          - guides/clusters/elastic.md
          - guides/clusters/slurm.md
          - guides/clusters/ray.md
          - guides/clusters/pool.md
          - guides/clusters/shared-folders.md
      - Other frameworks:
          - Lightning: guides/frameworks/lightning.md
          - Hugging Face Trainer: guides/frameworks/transformers.md
          - Accelerate: guides/frameworks/accelerate.md
          - DeepSpeed: guides/frameworks/deepspeed.md
          - JAX: guides/frameworks/jax.md
          - Keras: guides/frameworks/keras.md
          - TensorFlow: guides/frameworks/tensorflow.md
  - Reference:
      - What to expect:
          - reference/promises.md
          - reference/tested.md
          - reference/benchmarks.md
      - Library:
          - reference/api.md
          - reference/loader.md
          - reference/workers.md
          - reference/cache.md
      - Training:
          - Run: reference/run.md
          - reference/training/history.md
          - reference/training/steering.md
          - reference/training/mirrors.md
          - reference/training/losses.md
          - reference/training/rounding.md
          - reference/training/traffic.md
          - Exact trainers: reference/training/trainers.md
          - plan_memory: reference/training/planner.md
          - Replicas: reference/training/replicas.md
          - predict: reference/training/predict.md
          - reference/training/sweeps.md
      - Pool:
          - Jobs: reference/pool/jobs.md
          - Policies: reference/pool/policies.md
          - Simulator: reference/pool/simulator.md
      - Files:
          - reference/files/overview.md
          - reference/files/folders.md
          - reference/files/tables.md
          - reference/files/text.md
          - reference/files/csv.md
          - reference/files/tfrecord.md
          - reference/files/images.md
          - reference/files/tokens.md
          - reference/files/remote.md
          - reference/files/saved.md
          - reference/files/origins.md
      - Jobs:
          - reference/cli.md
          - reference/audit.md
          - reference/ranks.md
          - reference/environment.md
          - reference/stored-formats.md
          - reference/journal.md
  - Glossary: glossary.md
  - Architecture: architecture.md
