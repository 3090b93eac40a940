"""Fast POMDP solving in JAX, with certified bounds."""
