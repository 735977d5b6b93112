"""Matrix products, factorisations, and the type that holds a fitted matrix."""
