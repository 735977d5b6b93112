"""Read and check tables, labels and arguments. No statistics."""
