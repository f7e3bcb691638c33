# The manual as a site, for Zensical. `make docs` copies its sources to build/manual, so that their links hold.
site_name: tipe
site_description: Train convolutional networks on a CPU
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
nav:
  - Overview: README.md
  - docs/getting-started.md
  - Tasks:
      - docs/classification.md
      - docs/multi-label.md
      - docs/regression.md
      - docs/image-to-image.md
      - docs/segmentation.md
      - docs/detection.md
      - docs/keypoints.md
  - Guides for any task:
      - docs/data.md
      - docs/pretrained.md
      - docs/training.md
      - docs/evaluation.md
      - docs/prediction.md
      - docs/distributed.md
  - Your own network and loop:
      - docs/networks.md
      - docs/training-loop.md
      - docs/pytorch.md
  - Deploying:
      - docs/deploy.md
      - docs/deploy-c.md
      - docs/deploy-web.md
      - docs/quantization.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/tipe.md
      - docs/reference/nn.md
      - docs/reference/data.md
      - docs/reference/zoo.md
      - docs/reference/plots.md
      - docs/reference/errors.md
      - docs/data-formats.md
      - docs/onnx.md
      - docs/limits.md
      - docs/format-tipe.md
      - docs/format-1013.md
      - CHANGELOG.md
  - How it works:
      - docs/performance.md
      - docs/kernels.md
      - CONTRIBUTING.md
