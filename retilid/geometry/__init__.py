"""Neighbours, LID estimators, the regulariser and toy manifolds. Nothing here knows of OCT."""
