# The book extra brings JupyterLab, Jupytext, Keras, TensorFlow Probability, NumPy, OpenPIV,
# Matplotlib, ipywidgets, nbval and papermill, at the versions in constraints.txt.
name: pivuq
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -c constraints.txt
      - -e .[book]
