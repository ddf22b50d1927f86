"""The import that `tune` prints for users to paste, so it must keep working."""

from trainspeed.accelerate.rewrites import compiler_options, rewrite

__all__ = ["compiler_options", "rewrite"]
