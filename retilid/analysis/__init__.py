"""Probes, metrics, the evaluation table, Grad-CAM and UMAP."""
