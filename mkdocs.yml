# Zensical, the successor of Material for MkDocs, builds the site from these settings.
site_name: picp_fast
site_dir: build/site
use_directory_urls: false # so that the site also opens as plain files
exclude_docs: "*.py"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.betterem # leaves the star of (samples, channels, *grid) alone
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            # What only the package itself calls.
            filters: ["!^_", "^__call__$", "!^(adopt|agreed|ids|hashes|convert|converted|header|measure|check_.*|.et_extra_state)$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/install.md
      - how-to/speed-up-my-model.md
      - how-to/train.md
      - how-to/your-equation.md
      - how-to/your-files.md
      - how-to/rollouts.md
      - how-to/peaks-and-limits.md
      - how-to/meshes.md
      - how-to/check-a-band.md
      - how-to/shift.md
      - how-to/large-runs.md
      - how-to/export.md
      - how-to/darcy-files.md
      - how-to/extend.md
      - how-to/reproduce.md
  - Explanations:
      - explanation/guarantees.md
      - explanation/methods.md
      - explanation/error-estimates.md
      - explanation/kernels.md
      - explanation/accelerate.md
      - explanation/speed.md
      - explanation/paper.md
  - Reference:
      - reference/glossary.md
      - reference/layers.md
      - reference/equations.md
      - reference/calibration.md
      - reference/commands.md
      - reference/data-files.md
      - reference/stored-files.md
      - reference/scenarios.md
  - API:
      - reference/api/bands.md
      - reference/api/equations.md
      - reference/api/layers.md
      - reference/api/training.md
      - reference/api/files.md
