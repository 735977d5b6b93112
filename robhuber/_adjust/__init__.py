"""One robust regression, for covariates and known factors."""
