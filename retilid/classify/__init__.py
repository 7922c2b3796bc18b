"""From an encoder and labels to a classifier, its scores and its predictions."""
