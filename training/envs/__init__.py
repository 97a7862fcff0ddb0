"""Finding, building, checking and playing an env."""
