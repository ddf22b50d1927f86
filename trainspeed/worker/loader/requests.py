"""The requests of a `loader` case, for the frameworks that have a DataLoader."""

from __future__ import annotations

from pathlib import Path
from typing import Any


class LoaderRequests:
    framework = "torch"

    def open_loader(self, folder: str, generate: bool, **settings: Any) -> dict[str, Any]:
        from trainspeed.worker.loader import loading, photos  # Other cases do without numpy and PIL.

        images = photos.find(photos.generated(Path(folder)) if generate else Path(folder))
        digest, mean_bytes = photos.fingerprint(images)
        self.loading = loading.Loading(images, framework=self.framework, **settings)
        return {"model_hash": None if generate else digest, "images": {"count": len(images), "mean_bytes": mean_bytes}}

    def load(self, steps: int) -> dict[str, Any]:
        return {"seconds": self.loading.block(steps)}

    def close_loader(self) -> dict[str, Any]:
        self.loading.close()
        return {}
