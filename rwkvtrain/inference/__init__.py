"""Using a trained model: scoring and sampling."""
