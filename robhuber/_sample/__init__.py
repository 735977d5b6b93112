"""The standardised rows, with their weights and gaps: column scales and row sizes."""
