# conda env create --file environment.yml, from the repository's root.
name: retilid
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - filelock>=3.13
  - joblib>=1.5
  - numpy>=2.0
  - pandas>=2.2
  - pillow>=11
  - platformdirs>=4
  - safetensors>=0.5
  - scikit-learn>=1.6
  - scipy>=1.14
  - threadpoolctl>=3.1
  - timm>=1.0.20
  - pytorch>=2.11
  - torchvision>=0.26
  - tqdm>=4.66
  - typer>=0.16
  - charset-normalizer>=3.4
  - openpyxl>=3.1
  - pooch>=1.8
  - pydicom>=3.0
  - anywidget>=0.9
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.3
  - markdown-it-py>=3
  - nbformat>=5.10
  - papermill>=2.6
  - plotly>=6
  - tabulate>=0.9
  - umap-learn>=0.5.9
  - pip
  - pip:
      - --editable .
