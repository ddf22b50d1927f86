"""Where `Config` was first released, so this import must keep working."""

from trainspeed.spec.config import Config

__all__ = ["Config"]
