"""A checkpoint's config in; a description of its experts, and a verdict on them, out."""
