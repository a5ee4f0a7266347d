"""TensorFlow's two file formats, `graphdef` and `lite`, and the lowerings that they share, in `ops`."""
