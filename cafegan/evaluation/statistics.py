"""The field's .npz files of a mean and a covariance. Ours also say how they were made."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from cafegan.errors import UserError
from cafegan.metrics.frechet import Gaussian
from cafegan.storage import atomic, check_manifest, file_hash, manifest_text


@dataclass(frozen=True)
class Statistics:
    gaussian: Gaussian
    metric: str
    network: str | None
    """None for another tool's file, which says nothing of itself."""
    real: dict[str, Any]
    """The pictures that they were measured on."""

    @classmethod
    def read(cls, path: Path, metric: str | None = None, data: bytes | None = None) -> Self:
        """`metric` is the user's word for the file's protocol, and `data` its bytes if at hand."""
        try:
            with np.load(io.BytesIO(data) if data else path, allow_pickle=False) as arrays:
                mean, covariance = (arrays[key].astype(np.float64) for key in ("mu", "sigma"))
                about = json.loads(str(arrays["about"])) if "about" in arrays else None
        except FileNotFoundError:
            raise UserError(f"There is no file {path}. Check the path.") from None
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
            raise UserError(f"{path} is not an .npz with `mu` and `sigma`. Replace it.") from None
        finite = np.isfinite(mean).all() and np.isfinite(covariance).all()
        if not finite or mean.ndim != 1 or covariance.shape != mean.shape * 2:
            raise UserError(f"{path} does not hold a mean and its covariance. Replace it.")
        gaussian = Gaussian(torch.from_numpy(mean), torch.from_numpy(covariance))
        if about is not None:
            statistics = cls(gaussian, **check_manifest(about, "statistics", path))
            if metric not in (None, statistics.metric):
                raise UserError(
                    f"{path} says that it is for {statistics.metric}, not {metric}. "
                    "Leave --reference-protocol out."
                )
            return statistics
        if metric is None:
            raise UserError(
                f"{path} does not say how it was made. Name that with --reference-protocol: "
                "fid-galip for DF-GAN's and GALIP's files, fid-standard or fid-clean for others."
            )
        return cls(gaussian, metric, None, {"file": path.name, "content": file_hash(path)})

    def write(self, path: Path) -> None:
        with atomic(path) as partial:
            partial.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        about = {"metric": self.metric, "network": self.network, "real": self.real}
        mean, covariance = self.gaussian.mean.numpy(), self.gaussian.covariance.numpy()
        file = io.BytesIO()
        np.savez(file, mu=mean, sigma=covariance, about=manifest_text("statistics", about))
        return file.getvalue()
