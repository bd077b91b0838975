site_name: wholebatch
theme:
  font: false  # no requests to other hosts
  features: [content.code.copy]
use_directory_urls: false
docs_dir: build/manual  # which docs/build.py fills
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - recipes.md
  - memory.md
  - plan.md
  - exact.md
  - tiles.md
  - gpu.md
  - one-gpu.md
  - choosing.md
  - distributed.md
  - trainers.md
  - migrating.md
  - api.md
  - evidence.md
  - benchmarks.md
  - troubleshooting.md
  - CHANGELOG.md
  - architecture.md
