import asyncio
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The model sees HALO voxels around each tile, so that no seam shows where tiles join.
TILE = 64
HALO = 5
# Enough to keep every worker busy, while the memory held stays small however large the volume.
TILES_IN_FLIGHT = 32


async def predict(models: Any, volume: NDArray[np.float32]) -> NDArray[np.float32]:
    """The strength of the edge at each voxel of a volume of any size."""
    edges = np.empty_like(volume)
    corners = itertools.product(*(range(0, size, TILE) for size in volume.shape))

    async def take_tiles() -> None:
        for corner in corners:
            outputs = await models["detector"](tile=cut(volume, corner)[None, None])
            place = edges[tuple(slice(start, start + TILE) for start in corner)]
            place[...] = outputs["edges"][0, 0][tuple(map(slice, place.shape))]

    await asyncio.gather(*(take_tiles() for _ in range(TILES_IN_FLIGHT)))
    return edges


def cut(volume: NDArray[np.float32], corner: tuple[int, ...]) -> NDArray[np.float32]:
    """A tile with its halo. Past the volume's faces, the outermost voxels repeat."""
    spans = [(start - HALO, start + TILE + HALO) for start in corner]
    tile = volume[tuple(slice(max(low, 0), high) for low, high in spans)]
    missing = [
        (max(-low, 0), max(high - size, 0))
        for (low, high), size in zip(spans, volume.shape, strict=True)
    ]
    return np.pad(tile, missing, mode="edge") if np.any(missing) else tile
