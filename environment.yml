# conda env create --file environment.yml, from the repository's root.
name: retilid
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .
