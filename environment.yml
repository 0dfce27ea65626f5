# What ./dev installs into .env/ when micromamba, mamba or conda is on the PATH.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13.*=cpu*
  - torchvision=0.28.*=cpu*
  - numpy
  - pillow
  - scikit-learn
  - cloudpickle
  - python-xxhash
  - tabulate
  - tqdm
  - wrapt
  # Building. conda-forge's libtorch links only with conda-forge's compiler.
  - gxx
  - cmake
  - ninja
  - libboost-headers
  - libjpeg-turbo
  - pybind11
  - scikit-build-core
  - python-build
  - pip
  # Testing
  - catch2
  - pytest
  - pytest-timeout
  - pytest-xdist
  - hypothesis
  - psutil
  - lightning
  - accelerate
  - transformers
  - datasets
  - monai
  - fastai
  - pytorch_geometric
  - torchdata
  - timm
  - webdataset
  # Checking and charts
  - clang-format=22
  - clang-tools=22
  - clang-22  # Its headers, for clang-tidy.
  - ruff=0.16
  - actionlint
  - types-tabulate
  - types-tqdm
  - matplotlib-base
  - pip:
      - mypy==2.3.*
