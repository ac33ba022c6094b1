"""The fusion IR, with its builder, verifier, printer and transformations."""
