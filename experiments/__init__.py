"""Studies that use only jaxboost's public names."""
