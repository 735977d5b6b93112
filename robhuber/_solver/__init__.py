"""Minimise the penalised loss and the barrier on one component, to a certificate."""
