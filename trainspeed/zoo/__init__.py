"""Model files. Each is written like a user's own (docs/models.md), and `build` also gets the variant."""
