"""The model and the images of an audit."""
