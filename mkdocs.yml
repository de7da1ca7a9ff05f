site_name: pipeflow
site_description: Fast, exact loading and augmentation of training data
strict: true
exclude_docs: __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site asks nothing of other hosts
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections, search.highlight, toc.integrate]

extra_css: [site.css]

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+'  # so that "resize" finds fn.resize(...)

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Start here:
      - Contents: README.md
      - Installation: install.md
      - Tutorial: tutorial.md
      - Coming from PyTorch: pytorch.md
      - Coming from DALI: dali.md
      - Examples: examples/README.md
  - How to:
      - Train:
          - Epochs, resuming and bad files: guide.md
          - Frameworks: frameworks.md
          - Many ranks, and Ray: distributed.md
          - Samplers, mixing and packing: samplers.md
          - GPU: gpu.md
      - Read data:
          - Image files and labels: files.md
          - Video: video.md
          - Audio: audio.md
          - Text, JSON and scans: text.md
          - Record files: records.md
          - Arrays and tables: arrays.md
          - Parquet for Lightning: petastorm.md
          - COCO: coco.md
          - Storage and URLs: storage.md
          - Your own Python: external.md
      - Augment:
          - Operators: operators.md
          - Boxes and masks: detection.md
          - Arithmetic and conditions: expressions.md
          - Writing operators: writing-operators.md
      - Diagnose:
          - Inspecting and tuning: inspecting.md
          - Troubleshooting: troubleshooting.md
          - Storage benchmark: iobench.md
  - Reference:
      - Operators: reference.md
      - Pipeline and Loader: api.md
      - The authors' API: authors-api.md
      - Glossary: glossary.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Contributing: contributing.md
