"""Point-based solvers: the pure `pbvi`, and the anytime `solve` with its parts."""
