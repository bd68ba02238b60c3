"""The exact quadratic form ℓᵀKℓ as an operator."""
