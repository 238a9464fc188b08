"""The projections: three kernels, and the epilogue that they share."""
