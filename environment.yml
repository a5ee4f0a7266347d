name: nnkit
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - anywidget
  - huggingface_hub
  - hypothesis
  - ipywidgets
  - jax>=0.10
  - jupyterlab
  - llvmlite
  - matplotlib-base
  - numpy>=2
  - pocl
  - pygraphviz
  - pyopencl
  - pytest
  - python-graphviz
  - scikit-learn
  - scipy
  - pip
  - pip:
      - onnx>=1.24  # newer than conda-forge has
      - onnxruntime
      - resvg_py
      - --editable .
