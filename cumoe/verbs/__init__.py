"""The public verbs. Each checks its arguments, then calls its namesake in `reference` or `gpu`."""
