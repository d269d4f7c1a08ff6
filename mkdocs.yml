site_name: jaxboost
site_dir: build/site
use_directory_urls: false
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - losses.md
  - updates.md
  - data.md
  - training.md
  - tuning.md
  - xgboost.md
  - sklearn.md
  - variants.md
  - studies.md
  - parts.md
  - functional.md
  - models.md
  - scale.md
  - benchmarks.md
  - quality.md
  - reproductions.md
  - design.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
