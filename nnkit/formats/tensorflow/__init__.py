"""TensorFlow's two file formats, `graphdef` and `lite`, and the ops that both have, in `shared_ops`."""
