site_name: wengert
site_description: An array library with automatic differentiation and a compiler
use_directory_urls: false  # so that the site can be read without a server

theme:
  name: readthedocs
  highlightjs: false  # highlight.js would be fetched from the network; Pygments colors the code instead
  navigation_depth: 3

extra_css: [reference/style.css]
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/reference/hooks.py]
watch: [README.md, src]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "!^(Norm|Initializer)$"]  # aliases of types
            heading_level: 3
            inherited_members: true
            line_length: 100
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
            docstring_section_style: list

nav:
  - Home: index.md
  - Tutorials:
      - Tensors and .backward(): tutorials/backward.md
      - grad, jit, vmap and pmap: tutorials/transforms.md
      - tutorials/training.md
      - From a NumPy script to a fit: tutorials/numpy.md
      - tutorials/loops.md
      - examples/README.md
  - Porting:
      - porting/pytorch.md
      - porting/tensorflow.md
      - porting/jax.md
  - Computing:
      - tensors.md
      - numerics.md
      - random.md
      - numpy.md
      - derivatives.md
      - jit.md
      - loops.md
      - sizes.md
      - debugging.md
      - equations.md
  - Training:
      - models.md
      - optimizers.md
      - data.md
      - checkpoints.md
      - parallel.md
      - devices.md
  - About:
      - limits.md
      - CHANGELOG.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/tensor.md
      - reference/arrays.md
      - reference/transforms.md
      - reference/numerics.md
      - reference/numpy.md
      - reference/random.md
      - reference/nn.md
      - reference/optim.md
      - reference/data.md
      - reference/parallel.md
      - reference/debug.md
