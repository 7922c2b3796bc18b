"""Notebooks as batch jobs: their parameters, papermill and the HTML report."""
