name: nnkit
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - anywidget
  - hypothesis
  - ipywidgets
  - jax>=0.10
  - jupyterlab
  - matplotlib-base
  - numpy>=2
  - onnx
  - pygraphviz
  - pytest
  - python-graphviz
  - scipy
  - pip
  - pip:
      - onnxruntime
      - --editable .
