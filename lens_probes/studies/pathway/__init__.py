"""The pathway study, after Luo et al. (arXiv 2601.07422), with controls."""
